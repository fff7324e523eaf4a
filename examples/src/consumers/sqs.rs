//! SQS: delete a message only after the inbox has committed.

use txoutbox::sqs::aws_sdk_sqs::Client;
use txoutbox::sqs::event_from;

use super::{Shipping, ship};

/// Consumes until an error. Stopping there also leaves the later messages of that group unhandled.
pub async fn consume(client: &Client, queue: &str, inbox: Shipping) -> anyhow::Result<()> {
    let url = client.get_queue_url().queue_name(queue).send().await?.queue_url.unwrap_or_default();
    loop {
        let receive = client.receive_message().queue_url(&url).message_attribute_names("All");
        let received =
            receive.max_number_of_messages(10).wait_time_seconds(20).visibility_timeout(5).send().await?;
        for message in received.messages() {
            ship(&inbox, &event_from(queue, message, None)?).await?;
            client
                .delete_message()
                .queue_url(&url)
                .set_receipt_handle(message.receipt_handle.clone())
                .send()
                .await?;
        }
    }
}
