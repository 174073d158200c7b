//! What masters and stores demand of HTTP callers.

use kvmesh_wire::parse_switch;

#[derive(clap::Args)]
#[group(skip)]
pub struct GuardArgs {
    /// Require TLS at --http, except for /healthz and /readyz
    #[arg(long, env = "KVMESH_HTTP_TLS", value_name = "BOOL", value_parser = parse_switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    http_tls: Option<bool>,
    /// Require a credential or the token at --http, except for /healthz and /readyz
    #[arg(long, env = "KVMESH_HTTP_AUTH", value_name = "BOOL", value_parser = parse_switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    http_auth: Option<bool>,
}

impl GuardArgs {
    /// Whether TLS is required, and whether a secret is.
    pub fn demands(&self) -> (bool, bool) {
        (self.http_tls.unwrap_or(false), self.http_auth.unwrap_or(false))
    }
}
