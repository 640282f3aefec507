//! Cutting text to size.

/// At most `max_chars` of `text`: its head and tail, around a line that says how much is missing.
pub fn shorten(text: &str, max_chars: usize) -> String {
    if head(text, max_chars).len() == text.len() {
        return text.to_owned();
    }
    join_ends(text, text.len() as u64, max_chars).0
}

/// Like [`shorten`], for a text that once had `total_bytes`. Also returns the number left out.
pub fn join_ends(text: &str, total_bytes: u64, max_chars: usize) -> (String, u64) {
    let each = max_chars.saturating_sub(gap(total_bytes).len()) / 2;
    let (start, end) = (head(text, each), tail(text, each));
    let omitted = total_bytes.saturating_sub((start.len() + end.len()) as u64);
    (format!("{start}{}{end}", gap(omitted)), omitted)
}

/// The line that stands where bytes were left out.
pub fn gap(bytes: u64) -> String {
    format!("\n[... {bytes} bytes omitted ...]\n")
}

/// The start of `text` as one line of at most `max_chars`.
pub fn one_line(text: &str, max_chars: usize) -> String {
    let text = text.trim();
    let start = head(text, max_chars);
    let line = start.split_whitespace().collect::<Vec<_>>().join(" ");
    if start.len() == text.len() { line } else { format!("{}…", head(&line, max_chars.saturating_sub(1))) }
}

pub fn head(text: &str, chars: usize) -> &str {
    text.char_indices().nth(chars).map_or(text, |(end, _)| &text[..end])
}

fn tail(text: &str, chars: usize) -> &str {
    text.char_indices().rev().take(chars).last().map_or("", |(start, _)| &text[start..])
}

/// `text` in consecutive pieces of at most `max_bytes`, which must hold any character.
pub fn slices(mut text: &str, max_bytes: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (slice, rest) = text.split_at(text.floor_char_boundary(max_bytes));
        text = rest;
        (!slice.is_empty()).then_some(slice)
    })
}

/// The text of a file as an editor saved it: UTF-8, or what its byte order mark says.
pub fn decode_file(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

/// Empty if the two are the same.
pub fn unified_diff(old: &str, new: &str, old_name: &str, new_name: &str) -> String {
    // Past the time limit the diff is still right, only longer.
    let diff = similar::TextDiff::configure().timeout(std::time::Duration::from_secs(1)).diff_lines(old, new);
    diff.unified_diff().header(old_name, new_name).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shortened_text_keeps_both_ends_and_accounts_for_every_byte() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let text: String = (0..random.usize(..300)).map(|_| ['a', 'я', '語', '🦀'][random.usize(..4)]).collect();
            let max = random.usize(40..200);
            let short = shorten(&text, max);
            assert!(short.chars().count() <= max);
            let Some((start, rest)) = short.split_once("\n[... ") else {
                assert_eq!(short, text);
                continue;
            };
            let (omitted, end) = rest.split_once(" bytes omitted ...]\n").unwrap();
            assert!(text.starts_with(start) && text.ends_with(end));
            assert_eq!(start.len() + omitted.parse::<usize>().unwrap() + end.len(), text.len());
        }
    }

    #[test]
    fn a_line_is_cut_between_characters() {
        assert_eq!(one_line(" fix\r\n  the tests ", 40), "fix the tests");
        assert_eq!(one_line("🦀🦀🦀🦀", 3), "🦀🦀…");
    }
}
