//! What a topic's settings make of `acks=all`.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};
use rdkafka::error::KafkaError;
use txoutbox_core::BoxError;
use txoutbox_core::publisher::Durability;

use crate::client::Callbacks;

const TIMEOUT: Duration = Duration::from_secs(5);

/// This call blocks its thread.
pub(crate) fn of_topic(config: &ClientConfig, topic: &str) -> Result<Durability, BoxError> {
    let admin: AdminClient<_> =
        config.clone().set("allow.auto.create.topics", "false").create_with_context(Callbacks::default())?;
    let metadata = admin.inner().fetch_metadata(Some(topic), TIMEOUT)?;
    if let Some(code) = metadata.topics().iter().find_map(|topic| topic.error()) {
        return Err(KafkaError::MetadataFetch(code.into()).into());
    }
    let partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
    let replicas = partitions.map(|partition| partition.replicas().len()).min().unwrap_or(0);

    let options = AdminOptions::new().request_timeout(Some(TIMEOUT));
    let resources = [ResourceSpecifier::Topic(topic)];
    let described = admin.describe_configs(&resources, &options);
    let settings = tokio::runtime::Handle::current().block_on(described)?.pop().transpose()?;
    let get = |name| {
        let value = settings.as_ref().and_then(|settings| settings.get(name)?.value.as_deref());
        value.ok_or_else(|| format!("cannot read {name}; that needs the right DescribeConfigs"))
    };
    let in_sync: usize = get("min.insync.replicas")?.parse()?;
    Ok(if in_sync.min(replicas) < 2 {
        Durability::AtRisk(format!(
            "its replication factor is {replicas} and min.insync.replicas is {in_sync}, so one broker can take acknowledged \
             messages with it; use 3 and 2"
        ))
    } else if get("unclean.leader.election.enable")? == "true" {
        Durability::AtRisk(
            "a replica that lacks acknowledged messages can lead; turn off unclean.leader.election.enable"
                .to_owned(),
        )
    } else {
        Durability::Safe
    })
}
