//! The command's settings: flags, over `KVMESH_*` variables, over a TOML file.
//!
//! A setting is any flag that names a variable. A value from a variable or the file is added to the
//! command line as that flag, so all three sources mean the same by construction.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use anyhow::Result;
use clap::error::{ContextKind, ContextValue};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use kvmesh_wire::parse_duration;
use toml::Value;

use super::usage::usage;

/// The token itself has no flag, which would show in the list of processes.
pub const TOKEN_VARIABLE: &str = "KVMESH_TOKEN";
const CONFIG_VARIABLE: &str = "KVMESH_CONFIG";
const MAX_TYPOS: usize = 2;

/// A setting's values, from somewhere other than the command line.
struct Supplied {
    values: Vec<OsString>,
    origin: String,
}

/// Parses `args` with the settings that the environment and the file add to them.
pub fn parse(command: Command, mut args: Vec<OsString>) -> Result<ArgMatches> {
    args.insert(0, command.get_name().into());
    // This pass answers --help, which lists the variables, and finds the subcommand.
    let lenient = for_every_arg(command.clone(), |arg| arg.hide_env_values(true));
    let flags = lenient.ignore_errors(true).try_get_matches_from(&args)?;
    let (settings, flags) = chosen_settings(&command, &flags);

    let path = flags.get_raw("config").and_then(|mut paths| paths.next());
    let path = path.map(OsStr::to_owned).or_else(|| variable(CONFIG_VARIABLE));
    let mut file = path.map(|path| read_file(path.as_ref(), &command)).transpose()?;

    let mut origins = BTreeMap::new();
    let mut added = Vec::new();
    for (arg, long, name) in settings {
        let flagged = flags.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
        if flagged || long == "token-file" && variable(TOKEN_VARIABLE).is_some() {
            continue;
        }
        let from_variable =
            variable(name).map(|value| Supplied { values: vec![value], origin: name.to_owned() });
        let Some(supplied) = from_variable.or_else(|| file.as_mut()?.remove(long)) else {
            continue;
        };
        let values = supplied.values.join(OsStr::new(","));
        added.push([OsStr::new(&format!("--{long}=")), &values].join(OsStr::new("")));
        origins.insert(format!("--{long}"), supplied.origin);
    }
    let end = args.iter().position(|arg| arg == "--").unwrap_or(args.len());
    args.splice(end..end, added);
    let strict = for_every_arg(command, |arg| arg.env(None));
    strict.try_get_matches_from(args).map_err(|error| blame(error, &origins))
}

/// An empty variable counts as unset, as it does for the library.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Parses a duration that may not be zero.
pub fn positive_duration(text: &str) -> Result<Duration> {
    let duration = parse_duration(text)?;
    anyhow::ensure!(!duration.is_zero(), "it must be longer than zero");
    Ok(duration)
}

/// Parses a prefix of namespaces.
pub fn prefix(text: &str) -> Result<String> {
    Ok(kvmesh_protocol::parse_prefix(text)?.to_owned())
}

/// Splits `text` at its last `=`; `form` shows how to write it.
pub fn split_pair<'a>(text: &'a str, form: &str) -> Result<(&'a str, &'a str)> {
    let pair = text.rsplit_once('=').map(|(name, value)| (name.trim(), value.trim()));
    pair.filter(|(name, _)| !name.is_empty()).ok_or_else(|| anyhow::anyhow!("write {form}"))
}

/// Other programs set `KVMESH_*` variables too, so only a near miss gets a warning.
pub fn warn_of_misspelt_variables(command: &Command) {
    let known: Vec<_> = all_settings(command).into_iter().map(|(.., name)| name).collect();
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let known = known.iter().copied().chain([TOKEN_VARIABLE, "KVMESH_SOCKET_DIR"]);
        // Kubernetes sets KVMESH_PORT for a service named kvmesh.
        if name.starts_with("KVMESH_")
            && name != "KVMESH_PORT"
            && let Some(meant) = nearest(&name, known).filter(|meant| *meant != name)
        {
            tracing::warn!("{name} is not a setting and is ignored; did you mean {meant}?");
        }
    }
}

/// A flag with its long name and its variable.
type Setting<'a> = (&'a Arg, &'a str, &'a str);

fn own_settings(command: &Command) -> impl Iterator<Item = Setting<'_>> {
    command.get_arguments().filter_map(|arg| Some((arg, arg.get_long()?, arg.get_env()?.to_str()?)))
}

fn all_settings(command: &Command) -> Vec<Setting<'_>> {
    own_settings(command).chain(command.get_subcommands().flat_map(all_settings)).collect()
}

/// The settings of the chosen subcommand and its parents, and what was given for them.
fn chosen_settings<'a>(
    mut command: &'a Command,
    mut matches: &'a ArgMatches,
) -> (Vec<Setting<'a>>, &'a ArgMatches) {
    let mut settings: Vec<_> = own_settings(command).collect();
    if matches.subcommand().is_none() {
        settings.clear();
    }
    while let Some((name, inner)) = matches.subcommand()
        && let Some(subcommand) = command.find_subcommand(name)
    {
        (command, matches) = (subcommand, inner);
        settings.extend(own_settings(command));
    }
    (settings, matches)
}

/// A negative number reaches the flag's own parser, whose error names the flag.
fn for_every_arg(command: Command, change: fn(Arg) -> Arg) -> Command {
    let command = command.mut_args(|arg| {
        let takes_value = arg.get_action().takes_values();
        change(arg).allow_negative_numbers(takes_value)
    });
    command.mut_subcommands(|subcommand| for_every_arg(subcommand, change))
}

/// The file's settings by flag. One file may serve several commands, but a key that no command
/// knows is a mistake.
fn read_file(path: &Path, command: &Command) -> Result<BTreeMap<String, Supplied>> {
    let shown = path.display();
    let text = fs::read_to_string(path)
        .map_err(|error| usage(format!("cannot read the settings in {shown}: {error}")))?;
    let table: toml::Table = text.parse().map_err(|error| {
        usage(format!("{shown}: {error}Text goes in quotes, as in memory = \"4GiB\""))
    })?;
    let known = all_settings(command);
    let known = || known.iter().map(|(_, long, _)| *long).filter(|long| *long != "config");
    let mut settings = BTreeMap::new();
    for (key, value) in table {
        let (long, origin) = (key.replace('_', "-"), format!("{key:?} in {shown}"));
        let takes_pairs = all_settings(command)
            .iter()
            .any(|(arg, name, _)| *name == long && arg.get_value_delimiter().is_some());
        if value.is_table() && !takes_pairs {
            return Err(usage(format!("{origin} is a section; write settings at the top level")));
        }
        if !known().any(|known| known == long) {
            let hint = match nearest(&long.to_lowercase(), known()) {
                Some(meant) => format!("did you mean {meant:?}?"),
                None => "keys are named as the flags in `kvmesh COMMAND --help` are".to_owned(),
            };
            return Err(usage(format!("{origin} is not a setting; {hint}")));
        }
        let values: Vec<_> = words(value).into_iter().map(OsString::from).collect();
        let twice = format!("{origin} is set twice, with - and with _; keep one");
        if !values.is_empty() && settings.insert(long, Supplied { values, origin }).is_some() {
            return Err(usage(twice));
        }
    }
    Ok(settings)
}

/// A value as it would be typed: a list repeats a flag, and a table is a list of `NAME=VALUE`.
fn words(value: Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(values) => values.into_iter().flat_map(words).collect(),
        Value::Table(pairs) => pairs
            .into_iter()
            .map(|(name, value)| format!("{name}={}", words(value).join(",")))
            .collect(),
        scalar => vec![scalar.to_string()],
    }
}

fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let distances = known.map(|name| (strsim::damerau_levenshtein(word, name), name));
    distances.min().filter(|(typos, _)| *typos <= MAX_TYPOS).map(|(_, name)| name)
}

/// Names the variable or key behind a bad value, in place of a flag that the user never typed.
fn blame(mut error: clap::Error, origins: &BTreeMap<String, String>) -> anyhow::Error {
    if let Some(ContextValue::String(flag)) = error.get(ContextKind::InvalidArg)
        && let Some(origin) = flag.split([' ', '[', '=']).next().and_then(|flag| origins.get(flag))
    {
        error.insert(ContextKind::InvalidArg, ContextValue::String(origin.clone()));
    }
    error.into()
}
