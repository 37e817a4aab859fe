//! The background work of the native tiers.

use std::sync::Arc;

use super::Node;
use crate::call::{Name, Refusal};
use crate::config::Tier;
use crate::trace::Event;

pub(super) fn start(node: &Arc<Node>) {
    for (name, namespace) in &node.config.memory {
        let (node, name) = (node.clone(), name.clone());
        match namespace.tier {
            // If this fails, the first search tries again and reports it.
            Tier::Vector { .. } if node.store.shared().is_none() => drop(tokio::spawn(
                async move { node.gateway.memory.load_vectors(&name).await.is_ok() },
            )),
            Tier::Scratch { checkpoint_every: Some(period), .. } => {
                drop(tokio::spawn(async move {
                    while node
                        .gateway
                        .draining
                        .run_until_cancelled(tokio::time::sleep(period))
                        .await
                        .is_some()
                    {
                        checkpoint(&node, &name).await;
                    }
                }))
            }
            _ => {}
        }
    }
}

/// Takes the periodic checkpoints once more, after the last call.
pub(super) async fn stop(node: &Node) {
    for (name, namespace) in &node.config.memory {
        if let Tier::Scratch { checkpoint_every: Some(_), .. } = namespace.tier {
            checkpoint(node, name).await;
        }
    }
}

async fn checkpoint(node: &Node, namespace: &Name) {
    let gateway = &node.gateway;
    for due in gateway.memory.changed_sessions(namespace).chunks(256) {
        let stored = async {
            let sessions = due.iter().map(|part| part.session.clone()).collect();
            let receipt = &gateway.trace.commit_event(Event::Checkpoint { sessions }).await?;
            let each = due.iter().map(async |part| {
                let mut part = part.clone();
                let marks = gateway.sessions.marks(&part.session).await?;
                part.labels.extend(marks.iter().flat_map(|marks| &marks.labels).cloned());
                gateway.memory.checkpoint(vec![part], false, receipt).await
            });
            let results = futures_util::future::join_all(each).await;
            Ok::<_, Refusal>(results.into_iter().try_for_each(|result| result.map(drop))?)
        };
        if let Err(refusal) = stored.await {
            tracing::error!(namespace = &**namespace, %refusal, "cannot checkpoint scratch memory");
        }
    }
}
