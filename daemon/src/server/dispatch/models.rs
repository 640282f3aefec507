//! The methods for usage, past requests and the probe.

use std::sync::Arc;

use agentd_protocol::{
    method::*,
    rpc::{self, RpcError},
};
use anyhow::{Context, Result, bail};
use serde_json::json;

use super::{Api, Call, route};
use crate::{
    config::Config,
    context,
    probe::{self, Prober},
    server::connection::Client,
};

impl Api {
    pub(super) async fn handle_models(&self, call: &mut Call<'_>) {
        let client = call.client;
        route! { call:
            ProbeBudget => request => self.check_probe(&request.models, request.steps).map(|_| probe::budget(request.steps))?,
            Probe => request => Box::pin(self.probe(&request, client)).await?,
            UsageTotals => request => {
                let ledger = self.services.models.ledger.clone();
                tokio::task::spawn_blocking(move || ledger.totals(&request.since.unwrap_or_default())).await??
            },
            Requests => request => {
                let log = self.registry.get(&request.conversation)?.log.clone();
                context::requests(log, request.from.unwrap_or(1).max(1)).await?
            },
        }
    }

    fn check_probe(&self, models: &[String], steps: u32) -> Result<Arc<Config>> {
        if !(2..=probe::MAX_STEPS).contains(&steps) {
            bail!(RpcError::invalid(format!("a probe takes from 2 to {} steps", probe::MAX_STEPS)));
        }
        let config = self.services.config()?;
        models.iter().try_for_each(|model| config.split_model(model).map(drop))?;
        Ok(config)
    }

    async fn probe(&self, request: &Probe, client: &Client) -> Result<Scorecard> {
        let config = self.check_probe(std::slice::from_ref(&request.model), request.steps)?;
        let lines = client.dialog().lines;
        let progress = |criterion: Criterion| {
            let _ =
                lines.try_send(rpc::call(None, "probe/progress", &json!({"criterion": criterion})).unwrap_or_default());
        };
        let prober =
            Prober { registry: &self.registry, services: &self.services, config, request, progress: &progress };
        client.hung_up.run_until_cancelled(prober.run()).await.context("the client has gone")
    }
}
