//! `kvmesh completions`.

use anyhow::Result;
use clap_complete::Shell;

use crate::cli::support::output;

#[derive(clap::Args)]
#[command(after_help = "To try it in bash: source <(kvmesh completions bash)")]
pub struct Args {
    /// The shell to write the script for
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: Args, mut command: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "kvmesh", &mut script);
    output::write(&script)
}
