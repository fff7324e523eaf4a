use std::sync::Arc;

use crate::confirmations::Confirmations;
use crate::jobs::Jobs;
use crate::masking::Mask;
use crate::session::Sessions;
use crate::user::Token;
use crate::watch::Watch;

/// A dashboard that is being served.
pub(crate) struct Site {
    pub name: String,
    pub fleet: Arc<Watch>,
    pub tokens: Vec<Token>,
    pub mask: Option<Mask>,
    pub jobs: Jobs,
    pub confirmations: Confirmations,
    pub sessions: Sessions,
}
