//! The methods for the gateway and its keys.

use agentd_protocol::method::*;

use super::{Api, Call, route};

impl Api {
    pub(super) async fn handle_gateway(&self, call: &mut Call<'_>) {
        route! { call:
            GatewayStatus => _ => self.gateway.status()?,
            AddKey => request => self.gateway.add_key(request)?,
            RevokeKey => request => {
                Box::pin(self.gateway.revoke_key(&request.name)).await?;
                Done {}
            },
            DescribeEndpoint => request => Box::pin(self.gateway.describe(&request)).await?,
        }
    }
}
