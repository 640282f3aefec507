//! Values in place of placeholders, and back. Nothing here does I/O.

use aho_corasick::{AhoCorasick, MatchKind};
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::ExposeSecret;

use super::Secret;

const RESERVED_IN_ADDRESSES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// For one request.
pub struct Injector<'a> {
    secrets: &'a [Secret],
    /// The forms in which a reply may hold a value, each with what takes its place.
    forms: Vec<(String, String)>,
}

/// For that request's reply.
pub struct Scrubber {
    forms: Vec<(String, String)>,
    finder: AhoCorasick,
    /// The end of the body so far, which may be the start of a value.
    held: Vec<u8>,
}

impl<'a> Injector<'a> {
    pub fn new(secrets: &'a [Secret]) -> Self {
        let forms = secrets.iter().flat_map(|secret| {
            let value = secret.value.expose_secret();
            let in_json = serde_json::Value::from(value).to_string();
            let in_json = &in_json[1..in_json.len() - 1];
            let in_address = utf8_percent_encode(value, RESERVED_IN_ADDRESSES).to_string();
            [
                value.into(),
                in_json.into(),
                in_json.replace('/', "\\/"),
                in_address,
                BASE64_STANDARD_NO_PAD.encode(value),
            ]
            .map(|form| (form, secret.placeholder()))
        });
        Self { secrets, forms: forms.collect() }
    }

    /// A header's value with the secrets put in, if it holds any placeholder.
    pub fn inject(&mut self, header: &str) -> Option<String> {
        let fill = |text: &str| {
            let put = |text: String, secret: &Secret| text.replace(&secret.placeholder(), secret.value.expose_secret());
            Some(self.secrets.iter().fold(text.to_owned(), put)).filter(|filled| filled != text)
        };
        let basic = header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
        let decoded =
            basic.and_then(|(_, encoded)| String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok());
        let Some(credentials) = decoded else { return fill(header) };
        let filled = fill(&credentials)?;
        self.forms.push((BASE64_STANDARD_NO_PAD.encode(&filled), BASE64_STANDARD_NO_PAD.encode(credentials)));
        Some(format!("Basic {}", BASE64_STANDARD.encode(filled)))
    }

    pub fn into_scrubber(mut self) -> Result<Scrubber, aho_corasick::BuildError> {
        self.forms.dedup();
        let patterns = self.forms.iter().map(|(form, _)| form);
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(patterns)?;
        Ok(Scrubber { forms: self.forms, finder, held: Vec::new() })
    }
}

impl Scrubber {
    pub fn whole(&self, bytes: &[u8]) -> Vec<u8> {
        self.up_to(bytes, bytes.len()).0
    }

    /// The next piece of a body. It holds back only what could become a value, so a stream of events flows.
    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(piece);
        let longest = self.forms.iter().map(|(form, _)| form.len()).max().unwrap_or_default();
        let may_grow = |start: &usize| {
            let end = &self.held[*start..];
            self.forms.iter().any(|(form, _)| form.len() > end.len() && form.as_bytes().starts_with(end))
        };
        let open = (self.held.len().saturating_sub(longest)..self.held.len()).find(may_grow);
        let (scrubbed, used) = self.up_to(&self.held, open.unwrap_or(self.held.len()));
        self.held.drain(..used);
        scrubbed
    }

    pub fn finish(&self) -> Vec<u8> {
        self.whole(&self.held)
    }

    /// Scrubs as far as `end`, or to the end of a value that starts before it, and says how far that was.
    fn up_to(&self, bytes: &[u8], end: usize) -> (Vec<u8>, usize) {
        let (mut scrubbed, mut used) = (Vec::with_capacity(end), 0);
        for found in self.finder.find_iter(bytes).take_while(|found| found.start() < end) {
            scrubbed.extend_from_slice(&bytes[used..found.start()]);
            scrubbed.extend_from_slice(self.forms[found.pattern().as_usize()].1.as_bytes());
            used = found.end();
        }
        scrubbed.extend_from_slice(&bytes[used..end.max(used)]);
        (scrubbed, end.max(used))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_scrubbed_alike_wherever_it_is_cut() {
        let secret = |name, value| Secret::new(name, vec!["example.org".into()], value).unwrap();
        let secrets = [secret("A", "abababab"), secret("B", "ababababXY/Z")];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let words = ["abababab", "ababababXY/Z", "ababababXY\\/Z", "ab", "a", "XY", " "];
            let body: String = (0..random.usize(..12)).map(|_| words[random.usize(..words.len())]).collect();
            let mut scrubber = Injector::new(&secrets).into_scrubber().unwrap();
            let mut scrubbed: Vec<u8> =
                body.as_bytes().chunks(random.usize(1..15)).flat_map(|piece| scrubber.push(piece)).collect();
            scrubbed.extend(scrubber.finish());
            assert_eq!(scrubbed, scrubber.whole(body.as_bytes()), "{body}");
            assert!(!String::from_utf8(scrubbed).unwrap().contains("abababab"), "{body}");
        }
        assert_eq!(Injector::new(&secrets).into_scrubber().unwrap().push(b"data: 1\n\n"), b"data: 1\n\n");
    }
}
