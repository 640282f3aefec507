//! A caller's request in the provider's own dialect, passed on with the login.

use agentd_protocol::method::RequestKind;
use reqwest::header::HeaderMap;
use serde_json::{Map, Value};

use super::{Failure, Kind, Model, Observer, Purpose, dialect};

struct Tap<F>(F);

impl Model {
    /// Always asks for a stream, whose events go to `pass`. An error does not: it is the failure.
    pub async fn relay(
        &self,
        mut request: Map<String, Value>,
        headers: HeaderMap,
        pass: impl FnMut(Value) + Send,
    ) -> Result<(), Failure> {
        request.extend([("model".into(), self.wire_name().into()), ("stream".into(), true.into())]);
        let body = serde_json::to_vec(&request).unwrap_or_default();
        drop(request);
        let request = self.post(self.dialect().path(), body.into(), Purpose::Step).headers(headers);
        let mut booking = self.book();
        match self.stream(request, &mut Tap(pass), &mut booking.usage).await {
            // The filter's ending has been passed on as it came.
            Ok(_) | Err(Failure { kind: Kind::Filter, upstream: None, .. }) => booking.kind = RequestKind::Step,
            Err(failure) => return Err(self.explain(failure)),
        }
        Ok(())
    }
}

impl<F: FnMut(Value) + Send> Observer for Tap<F> {
    fn event(&mut self, data: &str) {
        if data.starts_with('{')
            && let Ok(event) = dialect::parse_value(data)
        {
            self.0(event);
        }
    }
}
