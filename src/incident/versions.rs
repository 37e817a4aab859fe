//! Every policy version that has been in force. `policy/VERSION` holds its config and its policies.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Error, Scene};
use crate::config::Config;
use crate::policy::{PolicySet, Written};
use crate::source::{Problem, Source};
use crate::state::Change;
use crate::trace::Receipt;

pub(super) const PREFIX: &str = "policy/";

#[derive(Serialize, Deserialize)]
struct Kept {
    config: Source,
    #[serde(flatten)]
    written: Written,
}

impl Scene {
    pub async fn keep_policies(
        &self,
        policies: &PolicySet,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        let key = [PREFIX, policies.version()].concat();
        let Some(written) = policies.written().cloned() else { return Ok(()) };
        if self.store.read::<serde::de::IgnoredAny>(key.clone()).await?.is_none() {
            let kept = Kept { config: self.gateway.config.written.0.clone(), written };
            self.store.write(Change::put(key, &kept, None)?, receipt).await?;
        }
        Ok(())
    }

    /// The inner error says why that version cannot be had. The files that its config names are
    /// read as they are today, so it must come out with the same version.
    pub async fn policies_of(
        &self,
        version: &str,
    ) -> Result<Result<Arc<PolicySet>, String>, Error> {
        let current = self.gateway.policies.load_full();
        if current.written().is_some() && **current.version() == *version {
            return Ok(Ok(current));
        }
        let Some(Kept { config, written }) = self.store.read([PREFIX, version].concat()).await?
        else {
            return Ok(Err("its policy version is not kept".into()));
        };
        let folder = self.gateway.config.written.1.clone();
        let compile =
            move || written.compile(&Config::parse(&config, &folder).map_err(|it| vec![it])?);
        let compiled: Result<_, Vec<Problem>> = tokio::task::spawn_blocking(compile)
            .await
            .map_err(|it| Error::Failed(it.to_string()))?;
        let changed = "its policy version cannot be made again, since Aegis or a file that the config names has changed";
        Ok(compiled
            .ok()
            .filter(|set| **set.version() == *version)
            .map(Arc::new)
            .ok_or(changed.into()))
    }
}
