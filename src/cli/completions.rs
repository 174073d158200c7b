//! `kvmesh completions`.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, output};

#[derive(clap::Args)]
#[command(after_help = "To try it in bash: source <(kvmesh completions bash)")]
pub struct Args {
    /// The shell to write the script for
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: Args) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "kvmesh", &mut script);
    output::write(&script)
}
