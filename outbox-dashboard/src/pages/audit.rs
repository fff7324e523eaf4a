//! The audit trail.

use std::sync::Arc;

use askama::Template;
use axum::response::Response;
use txoutbox_core::admin::AuditRecord;
use txoutbox_core::{Admin, ErrorKind, Uuid, printable};

use super::frame::{Frame, respond};
use crate::params::Params;
use crate::queries::{Cost, PageError};
use crate::text;
use crate::visit::Visit;
use crate::watch::Member;

const RECORDS: usize = 50;

#[derive(Template)]
#[template(path = "audit.html")]
struct Audit<'a> {
    frame: Frame<'a>,
    records: Result<Vec<AuditRecord>, PageError>,
    older: Option<Params>,
}

async fn records(visit: &Visit, member: &Member) -> Result<Vec<AuditRecord>, PageError> {
    visit.require_a_user("the audit trail")?;
    let before = visit.before::<Uuid>()?;
    let query = async move |admin: Arc<dyn Admin>| match admin.audit(before, RECORDS + 1).await {
        Err(error) if error.kind() == ErrorKind::Schema => {
            Ok(Err(format!("There is no trail: {}.", printable(&error.to_string()))))
        }
        records => records.map(Ok),
    };
    visit.query(member, Cost::Indexed, query).await?.map_err(PageError::Refused)
}

pub(crate) async fn audit(visit: &Visit, member: &Member) -> Result<Response, PageError> {
    let mut records = records(visit, member).await;
    let frame = Frame::new(visit, "audit");
    let older = records.as_mut().ok().filter(|records| records.len() > RECORDS).map(|records| {
        records.truncate(RECORDS);
        frame.here.with("before", records[RECORDS - 1].id)
    });
    Ok(respond(&Audit { frame, records, older }))
}
