//! The `kvmesh` command.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut args = env::args_os();
    let called_as = args.next().unwrap_or_default();
    let program = env::current_exe().map_or(called_as, Into::into);
    kvmesh::cli::run(vec![program], args).into()
}
