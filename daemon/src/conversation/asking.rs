//! Getting one step's reply, and changing the request for as long as that may get it accepted.

use std::time::Duration;

use agentd_protocol::{
    entry::{Body, Reply, Shape},
    method::Source,
    prompt::Options,
};
use anyhow::Result;

use super::{Conversation, Job, Origin, preview::PreviewWriter, turn::Turn};
use crate::{
    context,
    provider::{Failure, Kind, Message, Observer, Prompt, Purpose},
};

/// How often one step's request is made smaller after the provider has refused its size.
const MAX_OVERFLOWS: usize = 3;

impl Turn<'_> {
    pub(super) async fn ask(&mut self, stream: &mut Stream<'_>) -> Result<(Prompt, Reply)> {
        let first_shape = self.context.shape();
        let (mut overflows, mut has_dropped_state) = (0, false);
        loop {
            let prompt = self.compactor.fit(self.context).await?;
            let failure = match self.model.ask(&prompt, Purpose::Step, stream).await {
                Ok(reply) => return Ok((prompt, reply)),
                Err(failure) => failure,
            };
            let mut retry = || stream.retry(&failure, Duration::ZERO);
            let blames = |words: &[&str]| words.iter().any(|word| failure.message.to_lowercase().contains(word));
            let has_images = || prompt.items.iter().any(|item| matches!(item.message, Message::Image(_)));
            match failure.kind {
                Kind::Overflow { window } if overflows < MAX_OVERFLOWS => {
                    retry();
                    overflows += 1;
                    self.compactor.recover_from_overflow(self.context, window).await?;
                    self.instruct(self.context.shape()).await?;
                }
                Kind::StaleState if !std::mem::replace(&mut has_dropped_state, true) => {
                    retry();
                    self.context.append(Body::StateDropped)?;
                }
                // What is plainer but was refused too would only cost the later steps their rules.
                Kind::Filter => match self.context.plainer_shape() {
                    Some(shape) => {
                        retry();
                        self.instruct(shape).await?;
                    }
                    None => return self.instruct(first_shape).await.and(Err(failure.into())),
                },
                // A server without a projector answers 500.
                Kind::Rejected | Kind::Transient { .. }
                    if blames(&["image", "vision", "multimodal"]) && has_images() =>
                {
                    retry();
                    self.context.append(Body::ImagesDropped)?;
                }
                // The schema is in the prompt too, and the answer is checked anyway.
                Kind::Rejected
                    if prompt.options.format.is_some() && blames(&["format", "schema", "json", "output_config"]) =>
                {
                    retry();
                    self.context.options = Options { format: None, ..Options::clone(&prompt.options) }.into();
                }
                _ => return Err(failure.into()),
            }
        }
    }

    pub(super) async fn instruct(&mut self, shape: Shape) -> Result<()> {
        let shape = shape.max(if self.model.quirks.plain_instructions { Shape::Untagged } else { Shape::AsWritten });
        match self.job.origin {
            Origin::Guest { .. } => self.context.reshape(shape),
            _ => context::update_instructions(self.context, self.compactor, &self.policy, shape).await,
        }
    }
}

/// Shows a request's progress to the conversation's followers.
pub struct Stream<'a> {
    conversation: &'a Conversation,
    job: &'a Job,
    text: Option<PreviewWriter<'a>>,
    reasoning: Option<PreviewWriter<'a>>,
}

impl<'a> Stream<'a> {
    pub fn new(conversation: &'a Conversation, job: &'a Job) -> Self {
        Self { conversation, job, text: None, reasoning: None }
    }

    pub fn text(&self) -> Option<String> {
        self.text.as_ref().map(PreviewWriter::text)
    }
}

impl Observer for Stream<'_> {
    fn delta(&mut self, source: Source, text: &str) {
        if text.is_empty() {
            return;
        }
        let Conversation { log, previews, .. } = self.conversation;
        let preview = if source == Source::Text { &mut self.text } else { &mut self.reasoning };
        preview.get_or_insert_with(|| previews.open(log, self.job.turn, source)).push(text);
    }

    fn retry(&mut self, failure: &Failure, delay: Duration) {
        (self.text, self.reasoning) = (None, None);
        let retry = Body::Retry { reason: failure.message.clone(), delay_ms: delay.as_millis() as u64 };
        if let Err(error) = self.conversation.log.append(self.job.turn, retry) {
            tracing::error!("cannot log a retry: {error:#}");
        }
    }
}
