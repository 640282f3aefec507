//! From text in any script to the terms that are searched for.

use std::{collections::HashMap, sync::LazyLock};

use rust_stemmers::{Algorithm, Stemmer};

/// A hash of a word's stem. The index holds no text, so nothing of a removed conversation lingers in it.
pub type Term = u64;

/// Bounds the memory of the cache on output that is all numbers or hashes.
const MAX_CACHED_WORDS: usize = 20_000;

/// Remembers words, since stemming is most of the cost.
#[derive(Default)]
pub struct Terms(HashMap<String, Term>);

impl Terms {
    /// Each term of `text`, with the byte at which it starts.
    pub fn of(&mut self, text: &str) -> Vec<(usize, Term)> {
        let mut terms = Vec::new();
        let mut word_start = None;
        let mut last_unspaced = None;
        for (position, c) in text.char_indices().chain([(text.len(), ' ')]) {
            let is_unspaced = is_unspaced(c);
            if c.is_alphanumeric() && !is_unspaced {
                word_start.get_or_insert(position);
            } else if let Some(start) = word_start.take() {
                terms.push((start, self.word(&text[start..position])));
            }
            // With no spaces to go by, each character and each pair is a term.
            let starts = [Some(position), last_unspaced].into_iter().flatten().filter(|_| is_unspaced);
            terms.extend(starts.map(|start| (start, hash(&text[start..position + c.len_utf8()]))));
            last_unspaced = is_unspaced.then_some(position);
        }
        terms
    }

    fn word(&mut self, word: &str) -> Term {
        static ENGLISH: LazyLock<Stemmer> = LazyLock::new(|| Stemmer::create(Algorithm::English));
        static RUSSIAN: LazyLock<Stemmer> = LazyLock::new(|| Stemmer::create(Algorithm::Russian));
        if word.bytes().all(|byte| byte.is_ascii_digit()) {
            return hash(word);
        }
        if let Some(term) = self.0.get(word) {
            return *term;
        }
        let lower = word.to_lowercase().replace('ё', "е");
        let term = match () {
            () if lower.bytes().all(|byte| byte.is_ascii_lowercase()) => hash(&ENGLISH.stem(&lower)),
            () if lower.chars().all(|c| ('а'..='я').contains(&c)) => hash(&RUSSIAN.stem(&lower)),
            () => hash(&lower),
        };
        if self.0.len() >= MAX_CACHED_WORDS {
            self.0.clear();
        }
        self.0.insert(word.to_owned(), term);
        term
    }
}

/// Thai and Lao, Japanese kana, Han, and Hangul, whose words take their particles without a space.
fn is_unspaced(c: char) -> bool {
    matches!(c, '\u{e00}'..='\u{eff}' | '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}' | '\u{ac00}'..='\u{d7af}' | '\u{20000}'..='\u{2ffff}')
}

/// 40 bits, so that collisions are rare and terms short.
fn hash(stem: &str) -> Term {
    let [a, b, c, d, e, ..] = *blake3::hash(stem.as_bytes()).as_bytes();
    u64::from_le_bytes([a, b, c, d, e, 0, 0, 0])
}
