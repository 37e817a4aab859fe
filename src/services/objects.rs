//! Object storage: S3 and its likes, GCS, or a folder.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryStreamExt;
use http_body_util::{BodyExt, Full};
use object_store::aws::{AmazonS3Builder, Checksum};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ClientOptions, Error, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};

use super::{Health, describe};
use crate::config::{self, Place};
use crate::source::Problem;
use crate::sync::blocking;
use crate::upstream::{self, Client, tls::Roots};

/// A larger file goes and comes in parts of this size.
const PART: u64 = 8 << 20;
/// Of any one reply. A bundle of entries is at most 16 MiB.
const MAX_REPLY: usize = 40 << 20;

/// The objects below one prefix. Errors quote no content.
#[derive(Debug)]
pub struct Objects {
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    pub health: Health,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Put {
    /// One that is there already must be the same.
    Once,
    Over,
}

/// Our one HTTP client, for `object_store`.
#[derive(Clone, Debug)]
struct Http(Client, Duration);

impl Objects {
    pub fn new(place: &Place, settings: &config::ObjectStore) -> Result<Self, Problem> {
        let unusable = |error: &dyn std::error::Error| {
            Problem::error(format!("cannot use {place}: {}", describe(error)))
        };
        let (store, prefix): (object_store::Result<Arc<dyn ObjectStore>>, _) = match place {
            Place::Folder(folder) => {
                std::fs::create_dir_all(folder).map_err(|it| unusable(&it))?;
                let store = LocalFileSystem::new_with_prefix(folder);
                (store.map(|it| Arc::new(it.with_fsync(true)) as _), Path::default())
            }
            Place::Bucket(url) => {
                let is_plain = settings.endpoint.as_ref().is_some_and(|it| it.scheme() == "http");
                let roots = settings.ca_file.as_deref().map_or(Roots::System, Roots::File);
                // Credentials may still come over HTTPS.
                let client =
                    upstream::client(roots, settings.timeout).or_else(|problem| match is_plain {
                        true => upstream::client(Roots::None, settings.timeout),
                        false => Err(problem),
                    });
                let prefix = Path::from_url_path(url.path()).map_err(|it| unusable(&it))?;
                (bucket(url, settings, Http(client?, settings.timeout)), prefix)
            }
        };
        Ok(Self {
            store: store.map_err(|it| unusable(&it))?,
            prefix,
            health: Health::new("object_store"),
        })
    }

    pub async fn get(&self, name: &str) -> Result<Option<Bytes>, String> {
        self.unless_absent(async { self.store.get(&self.path(name)).await?.bytes().await }.await)
    }

    pub async fn put(&self, name: &str, content: Bytes, how: Put) -> Result<(), String> {
        let mode = if how == Put::Once { PutMode::Create } else { PutMode::Overwrite };
        match self.store.put_opts(&self.path(name), content.clone().into(), mode.into()).await {
            Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) => {
                match self.get(name).await? {
                    Some(there) if there == content => Ok(()),
                    Some(_) => Err(format!("{name} is there already, with other content")),
                    None => Err(format!("{name} is being written by another")),
                }
            }
            put => self.noted(put).map(drop),
        }
    }

    pub async fn upload(&self, name: &str, mut file: File) -> Result<(), String> {
        let mut part = next_part(&mut file).await?;
        if (part.len() as u64) < PART {
            return self.put(name, part, Put::Over).await;
        }
        let mut upload = self.noted(self.store.put_multipart(&self.path(name)).await)?;
        let sent = async {
            while !part.is_empty() {
                self.noted(upload.put_part(std::mem::take(&mut part).into()).await)?;
                part = next_part(&mut file).await?;
            }
            self.noted(upload.complete().await).map(drop)
        };
        let sent = sent.await;
        if sent.is_err() {
            let _ = upload.abort().await;
        }
        sent
    }

    /// Leaves the file at its start. Gives whether the object is there.
    pub async fn download(&self, name: &str, file: &mut File) -> Result<bool, String> {
        let Some(size) = self.size(name).await? else { return Ok(false) };
        for start in (0..size).step_by(PART as usize) {
            let part = self.noted(
                self.store.get_range(&self.path(name), start..size.min(start + PART)).await,
            )?;
            blocking(|| file.write_all(&part)).await.map_err(|it| it.to_string())?;
        }
        file.rewind().map(|()| true).map_err(|it| it.to_string())
    }

    pub async fn size(&self, name: &str) -> Result<Option<u64>, String> {
        self.unless_absent(self.store.head(&self.path(name)).await.map(|it| it.size))
    }

    pub async fn delete(&self, name: &str) -> Result<(), String> {
        self.unless_absent(self.store.delete(&self.path(name)).await).map(drop)
    }

    /// The last part of each object's name.
    pub async fn list(&self) -> Result<Vec<String>, String> {
        let all = self
            .store
            .list(Some(&self.prefix))
            .map_ok(|it| it.location.filename().unwrap_or_default().to_owned());
        self.noted(all.try_collect().await)
    }

    /// A bucket that is not there would pass for one without some object.
    pub async fn probe(&self) -> Result<(), String> {
        self.noted(self.store.list_with_delimiter(Some(&self.prefix)).await).map(drop)
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(name.split('/').map(Into::into)).collect()
    }

    fn unless_absent<T>(&self, result: object_store::Result<T>) -> Result<Option<T>, String> {
        self.noted(match result {
            Err(Error::NotFound { .. }) => Ok(None),
            other => other.map(Some),
        })
    }

    fn noted<T>(&self, result: object_store::Result<T>) -> Result<T, String> {
        let result = result.map_err(|error| format!("{:.400}", describe(&error)));
        self.health.note(result.as_ref().err().map(String::as_str));
        result
    }
}

/// Credentials come from the provider's usual variables, or from the pod's identity.
fn bucket(
    url: &url::Url,
    settings: &config::ObjectStore,
    http: Http,
) -> object_store::Result<Arc<dyn ObjectStore>> {
    let retry =
        RetryConfig { max_retries: 1, retry_timeout: settings.timeout, ..RetryConfig::default() };
    let (name, endpoint) = (
        url.host_str().unwrap_or_default(),
        settings.endpoint.as_ref().map(|it| it.as_str().trim_end_matches('/')),
    );
    if url.scheme() == "gs" {
        let builder =
            GoogleCloudStorageBuilder::from_env().with_bucket_name(name).with_retry(retry);
        return Ok(Arc::new(
            endpoint
                .into_iter()
                .fold(builder, |it, url| it.with_base_url(url))
                .with_http_connector(http)
                .build()?,
        ));
    }
    // Object Lock wants a checksum.
    let builder = AmazonS3Builder::from_env()
        .with_bucket_name(name)
        .with_retry(retry)
        .with_checksum_algorithm(Checksum::SHA256);
    let builder = settings.region.iter().fold(builder, |it, region| it.with_region(region));
    let builder = endpoint.into_iter().fold(builder, |it, url| {
        it.with_config(object_store::aws::AmazonS3ConfigKey::S3Endpoint, url).with_allow_http(true)
    });
    Ok(Arc::new(builder.with_http_connector(http).build()?))
}

impl HttpConnector for Http {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Http {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let request = request.map(|body| body.map_err(Into::into).boxed_unsync());
        let reply = upstream::fetch(&self.0, request, self.1, MAX_REPLY).await;
        let reply = reply
            .map_err(|cause| HttpError::new_boxed(HttpErrorKind::Interrupted, cause.into()))?;
        Ok(reply.map(|body| HttpResponseBody::new(Full::new(body).map_err(|never| match never {}))))
    }
}

async fn next_part(file: &mut File) -> Result<Bytes, String> {
    let mut part = Vec::new();
    let read = blocking(|| file.take(PART).read_to_end(&mut part)).await;
    read.map(|_| part.into()).map_err(|it| it.to_string())
}
