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
        let (mut booking, mut decoder) = (self.book(), self.dialect().decoder());
        let streamed = self.stream(request, &mut *decoder, &mut Tap(pass)).await;
        booking.usage = decoder.usage().unwrap_or_default();
        let finish = |()| match decoder.finish() {
            // The filter's ending has been passed on as it came, which a filter's error has not.
            Ok(_) | Err(Failure { kind: Kind::Filter, .. }) => Ok(()),
            Err(failure) => Err(failure),
        };
        streamed.and_then(finish).map_err(|failure| self.explain(failure))?;
        booking.kind = RequestKind::Step;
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
