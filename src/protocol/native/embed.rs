//! Vectors from an OpenAI-compatible upstream, by a child call on the path of every call.

use std::collections::BTreeSet;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::input;
use crate::call::{Code, Executed, Name, Part, Refusal, Resource};
use crate::config::{Embeddings, Tier};
use crate::gateway::Exchange;
use crate::json::Rules;
use crate::memory::{Batch, Vector, Version};
use crate::protocol::body::Inflow;
use crate::protocol::path::Path;
use crate::protocol::{Front, Inbound};
use crate::upstream::full;

/// Gives a vector to each new version that needs one.
pub(super) async fn fill(
    front: &Front,
    batch: &mut Batch,
    exchange: &mut Exchange,
) -> Result<(), Refusal> {
    let lacks = |version: &Version| {
        let tier = front.config.memory.get(&version.namespace).map(|it| &it.tier);
        matches!(tier, Some(Tier::Vector { .. }))
            && version.vector.is_none()
            && version.ended.is_none()
    };
    let mut lacking: Vec<_> = batch
        .steps
        .iter_mut()
        .filter_map(|it| it.written.as_mut())
        .filter(|it| lacks(it))
        .collect();
    for namespace in lacking.iter().map(|it| it.namespace.clone()).collect::<BTreeSet<_>>() {
        let versions: Vec<_> = lacking.iter_mut().filter(|it| it.namespace == namespace).collect();
        let values: Vec<_> = versions.iter().map(|it| it.value.clone()).collect();
        let vectors = Box::pin(embed(front, &namespace, &values, exchange)).await?;
        versions
            .into_iter()
            .zip(vectors)
            .for_each(|(version, vector)| version.vector = Some(vector));
    }
    Ok(())
}

/// One for each JSON value. A string is embedded as its text, and any other value as its JSON.
pub(super) async fn embed(
    front: &Front,
    namespace: &Name,
    values: &[Bytes],
    exchange: &mut Exchange,
) -> Result<Vec<Vector>, Refusal> {
    let failed = |cause: &str| {
        Refusal::new(Code::UpstreamFailed, format!("the embeddings upstream {cause}"))
    };
    let Tier::Vector { dimensions, embeddings: Some(embeddings) } =
        &front.gateway.memory.namespace(namespace)?.1.tier
    else {
        return Err(failed("is not set"));
    };
    let mut texts = Vec::new();
    for value in values {
        let clean = exchange.scrub(
            Part::json(value.clone(), Rules::lenient(512))?,
            &Resource::Memory(namespace.clone()),
        )?;
        texts.extend(
            clean
                .arguments()
                .map(|it| it.root.as_str().unwrap_or(it.root.raw().into()).into_owned()),
        );
    }
    let mut body = json!({ "model": embeddings.model, "input": texts, "encoding_format": "float" });
    body.as_object_mut()
        .filter(|_| embeddings.shorten)
        .map(|it| it.insert("dimensions".into(), json!(dimensions)));
    let (status, reply) =
        call(front, embeddings, body.to_string(), exchange).await.map_err(|refusal| {
            let reason = format!("the call for its embedding failed: {refusal}");
            Refusal { reason, executed: Executed::No, ..refusal }
        })?;
    if !(200..300).contains(&status) {
        return Err(failed(&format!("answered {status}")));
    }
    let reply = Part::json(reply, Rules::lenient(64)).ok();
    let data = reply.as_ref().and_then(|it| it.arguments()?.root.get("data"));
    let mut data: Vec<_> = data.iter().flat_map(|list| list.elements()).collect();
    data.sort_by_key(|one| one.get("index").and_then(|index| index.raw().parse::<usize>().ok()));
    if data.len() != values.len() {
        return Err(failed(&format!("gave {} vectors for {} texts", data.len(), values.len())));
    }
    let vectors =
        data.iter().map(|one| input::vector(one.get("embedding").unwrap_or(*one), *dimensions));
    vectors
        .collect::<Result<_, _>>()
        .map_err(|cause| failed(&format!("gave a wrong vector: it {cause}")))
}

async fn call(
    front: &Front,
    embeddings: &Embeddings,
    body: String,
    exchange: &mut Exchange,
) -> Result<(u16, Bytes), Refusal> {
    let Embeddings { upstream, path, .. } = embeddings;
    let (target, unfit) =
        (format!("/{upstream}/{path}"), || input::malformed("its `path` is not valid"));
    let request = Request::builder().method(Method::POST).uri(&target).body(());
    let (mut head, ()) = request.map_err(|_| unfit())?.into_parts();
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let mut path = Path::normalise(head.uri.path());
    let proxy = path.take_first().and_then(|first| front.proxies.get(&*first)).ok_or_else(unfit)?;
    let (arrival, caller) = (exchange.child(), exchange.subject().caller.clone());
    let body = Inflow::reply(full(body), &front.budget);
    let inbound = Inbound { arrival, caller, head, path, body, hung_up: CancellationToken::new() };
    let (head, body) = proxy.serve_remote(front, inbound).await.result?.into_parts();
    let body =
        Inflow::reply(body, &front.budget).read_request(&head.headers, &front.config.http).await;
    Ok((
        head.status.as_u16(),
        body.map_err(|refusal| Refusal { code: Code::UpstreamFailed, ..refusal })?,
    ))
}
