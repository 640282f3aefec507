//! The questions that wait for the user.
//!
//! They can appear in the middle of a word. So no single key says yes: an answer is typed or chosen
//! after the question has appeared, and then confirmed.

use agentd_protocol::{
    approval::Answer,
    entry::{Entry, Seq},
};

use crate::{
    approval::{self, Question},
    view::{self, Line, Look, Transcript},
};

const CHOICES: [(Answer, &str, &str); 4] = [
    (Answer::Once, "y", "yes"),
    (Answer::Conversation, "c", "yes, for this conversation"),
    (Answer::Always, "a", "yes, always in this workspace"),
    (Answer::No, "n", "no"),
];

#[derive(Default)]
pub struct Approvals {
    /// Only the first is asked.
    open: Vec<Question<Asking>>,
}

#[derive(Default)]
struct Asking {
    /// The transcript's block in which it was last shown.
    block: Option<usize>,
    /// The draft has been empty since it was shown, so a word there was typed for it.
    is_listening: bool,
    /// Among the choices, once the user has moved away from the last.
    chosen: Option<usize>,
}

impl Approvals {
    pub fn observe(&mut self, entry: &Entry) {
        approval::track(&mut self.open, entry);
    }

    pub fn settle(&mut self, request: Seq) {
        self.open.retain(|question| question.request != request);
    }

    /// The one that the user can see.
    pub fn request(&self) -> Option<Seq> {
        self.open.first().filter(|question| question.state.block.is_some()).map(|question| question.request)
    }

    /// Keeps the whole question as the transcript's last block, right above its answers. Says whether it is new.
    pub fn show(&mut self, transcript: &mut Transcript, draft: &str) -> bool {
        let Some(question) = self.open.first_mut() else { return false };
        question.state.is_listening |= draft.is_empty();
        if question.state.block != Some(transcript.blocks()) {
            let text = Line::new(Look::BOLD, &question.text());
            let mark = Line::new(Look::YELLOW.and(Look::BOLD), "? ");
            transcript.block(text.wrap(view::size().0, &mark, &Line::default().padded_to(2)));
        }
        question.state.block.replace(transcript.blocks()).is_none()
    }

    pub fn move_by(&mut self, step: isize) {
        if let Some(Question { state, .. }) = self.open.first_mut() {
            state.chosen = Some((state.chosen() as isize + step).rem_euclid(CHOICES.len() as isize) as usize);
        }
    }

    /// What Enter would answer. With any other draft, it sends that to the model.
    pub fn answer(&self, draft: &str) -> Option<Answer> {
        let question = self.open.first().filter(|question| question.state.is_listening)?;
        if draft.is_empty() { Some(CHOICES[question.state.chosen()].0) } else { approval::parse_answer(draft) }
    }

    pub fn rows(&self, draft: &str) -> Vec<Line> {
        let row = |(answer, key, text): (Answer, &str, &str)| match self.answer(draft) == Some(answer) {
            true => Line::new(Look::CYAN.and(Look::BOLD), &format!("▸ {key}  {text}")),
            false => Line::new(Look::CYAN, &format!("  {key}  ")).with(Look::PLAIN, text),
        };
        self.request().map_or_else(Vec::new, |_| CHOICES.map(row).into())
    }
}

impl Asking {
    fn chosen(&self) -> usize {
        self.chosen.unwrap_or(CHOICES.len() - 1)
    }
}
