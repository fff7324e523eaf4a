//! An array as the text that PostgreSQL casts to one: `{1,NULL}` or `{"a","b\"c"}`.

use txoutbox_sql::statement::{Type, Value};

/// `None` if an element is not of that type.
pub(crate) fn text_form(values: &[Value<'_>], of: Type) -> Option<Vec<u8>> {
    let mut array = Vec::from(*b"{");
    for (position, value) in values.iter().enumerate() {
        array.extend((position > 0).then_some(b','));
        match (of, value) {
            (_, Value::Null) => array.extend(b"NULL"),
            (Type::Int, Value::Int(number)) => array.extend(itoa::Buffer::new().format(*number).as_bytes()),
            (Type::Int, Value::Flag(flag)) => array.push(if *flag { b'1' } else { b'0' }),
            (Type::Text | Type::Key, Value::Text(text)) => quote(&mut array, text.as_bytes()),
            (Type::Key, Value::Bytes(bytes)) => quote(&mut array, bytes),
            _ => return None,
        }
    }
    array.push(b'}');
    Some(array)
}

/// Quoted, an element keeps its spaces, and the word NULL is text.
fn quote(array: &mut Vec<u8>, element: &[u8]) {
    array.push(b'"');
    let mut start = 0;
    for special in memchr::memchr2_iter(b'"', b'\\', element) {
        array.extend_from_slice(&element[start..special]);
        array.push(b'\\');
        start = special;
    }
    array.extend_from_slice(&element[start..]);
    array.push(b'"');
}
