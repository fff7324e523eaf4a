use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::{Arc, Mutex};

use txoutbox::{Event, PublishError, Publisher, async_trait};

use crate::{Written, blocking};

const MAX_PAYLOAD: usize = 1 << 20;

/// Appends each event to a file, as a line of JSON.
pub(crate) struct FilePublisher(Arc<Mutex<File>>);

impl FilePublisher {
    pub(crate) fn create(path: &Path) -> std::io::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(File::options().create(true).append(true).open(path)?))))
    }
}

#[async_trait]
impl Publisher for FilePublisher {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        if event.payload().is_some_and(|payload| payload.len() > MAX_PAYLOAD) {
            return Err(PublishError::rejected("the payload is over this file's limit of 1 MiB"));
        }
        let file = Arc::clone(&self.0);
        let line = serde_json::to_string(&Written::from(event)).map_err(PublishError::rejected)?;
        let appended = blocking(move || {
            let mut file = file.lock().map_err(|_| "a write panicked")?;
            file.write_all((line + "\n").as_bytes())?;
            // Only now may the relay mark the row.
            Ok(file.sync_data()?)
        });
        appended.await.map_err(PublishError::unavailable)
    }
}
