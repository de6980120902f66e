//! The one place where a user's text file is decoded.

use std::io::Read;

/// Reads a text file as UTF-8, without its byte order mark. UTF-16 with a mark, as PowerShell writes it, is converted.
/// Other bytes pass unchanged, so that each reader decides where an invalid one matters.
pub fn decode_text(file: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_order_mark_is_followed_and_other_bytes_stay() {
        for (file, expected) in [
            (&b"\xff\xfea\0\xe9\0"[..], "aé".as_bytes()),
            (b"\xfe\xff\0a\0\xe9", "aé".as_bytes()),
            (b"\xef\xbb\xbfa\xe9", b"a\xe9"),
            (b"a\xe9", b"a\xe9"),
        ] {
            let mut text = Vec::new();
            decode_text(file).read_to_end(&mut text).unwrap();
            assert_eq!(text, expected);
        }
    }
}
