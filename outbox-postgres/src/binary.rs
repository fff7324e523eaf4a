//! The built-in types, and their binary form.

use txoutbox_core::{BoxError, Uuid};
use txoutbox_sql::record::Cell;

/// The oids of the built-in types.
#[expect(missing_docs, reason = "the names say it")]
pub mod oid {
    pub const BOOL: u32 = 16;
    pub const BYTEA: u32 = 17;
    pub const INT8: u32 = 20;
    pub const INT2: u32 = 21;
    pub const INT4: u32 = 23;
    pub const TEXT: u32 = 25;
    pub const JSON: u32 = 114;
    pub const CHAR: u32 = 1042;
    pub const VARCHAR: u32 = 1043;
    pub const TIMESTAMP: u32 = 1114;
    pub const TIMESTAMPTZ: u32 = 1184;
    pub const UUID: u32 = 2950;
    pub const JSONB: u32 = 3802;
    /// Those that [`cell`](super::cell) turns into what they are as text.
    pub const PLAIN: [u32; 10] = [BOOL, INT8, INT2, INT4, TEXT, JSON, CHAR, VARCHAR, UUID, JSONB];
}

/// A time is in microseconds since 2000. What is of no type named here must be text or bytes.
pub fn cell(kind: u32, bytes: &[u8]) -> Result<Cell, BoxError> {
    Ok(match kind {
        oid::BOOL => Cell::Int(u8::from_be_bytes(bytes.try_into()?).into()),
        oid::INT2 => Cell::Int(i16::from_be_bytes(bytes.try_into()?).into()),
        oid::INT4 => Cell::Int(i32::from_be_bytes(bytes.try_into()?).into()),
        oid::INT8 | oid::TIMESTAMP | oid::TIMESTAMPTZ => Cell::Int(i64::from_be_bytes(bytes.try_into()?)),
        oid::UUID => Cell::Bytes(Uuid::from_bytes(bytes.try_into()?).to_string().into()),
        oid::JSONB => Cell::Bytes(bytes.strip_prefix(&[1]).ok_or("jsonb has an unknown version")?.to_vec()),
        _ => Cell::Bytes(bytes.to_vec()),
    })
}
