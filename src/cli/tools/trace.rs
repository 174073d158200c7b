//! Traces of requests, in the JSON Lines format that Mooncake's authors published.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use flate2::read::MultiGzDecoder;
use serde::Deserialize;

const FORM: &str = r#"each line is one request, such as {"hash_ids": [0, 1, 2]}"#;

#[derive(Deserialize)]
struct Request {
    /// Wide enough for both signed and unsigned 64-bit hashes.
    hash_ids: Vec<i128>,
}

/// Each request's blocks. Equal ids are the same block with the same prefix.
pub struct Trace {
    pub prompts: Vec<Vec<u64>>,
    /// The block references in all prompts; never 0.
    pub blocks: u64,
}

impl Trace {
    /// Reads all of a file, so that a mistake in it is found before anything is done.
    pub fn read(path: &Path) -> Result<Self> {
        let trace = read_text(path).map_err(Into::into).and_then(|text| Self::parse(&text));
        trace.with_context(|| format!("cannot read the trace {path:?}"))
    }

    fn parse(text: &str) -> Result<Self> {
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
        let prompts = lines.filter(|(_, line)| !line.trim().is_empty()).map(|(number, line)| {
            let request: Request = serde_json::from_str(line).map_err(|error| {
                // The parser saw one line, so its own line number would mislead.
                let text = error.to_string();
                let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
                anyhow!("line {number}, column {}: {cause}; {FORM}", error.column())
            })?;
            Ok(request.hash_ids.into_iter().map(|id| id as u64).collect())
        });
        let prompts: Vec<Vec<u64>> = prompts.collect::<Result<_>>()?;
        let blocks = prompts.iter().map(|prompt| prompt.len() as u64).sum();
        ensure!(blocks > 0, "it has no blocks; {FORM}");
        Ok(Self { prompts, blocks })
    }

    /// `hits` as a share of all block references.
    pub fn hit_rate(&self, hits: u64) -> f64 {
        hits as f64 / self.blocks as f64
    }
}

fn read_text(path: &Path) -> io::Result<String> {
    if path == Path::new("-") {
        io::read_to_string(io::stdin())
    } else if path.extension().is_some_and(|extension| extension == "gz") {
        io::read_to_string(MultiGzDecoder::new(File::open(path)?))
    } else {
        io::read_to_string(File::open(path)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_ends_blank_lines_and_a_byte_order_mark_change_nothing() {
        let text =
            "\u{feff}{\"hash_ids\": [1, -2], \"timestamp\": 0}\r\n \r\n\r\n{\"hash_ids\": []}";
        assert_eq!(Trace::parse(text).unwrap().prompts, [vec![1, u64::MAX - 1], vec![]]);
    }

    #[test]
    fn a_malformed_line_is_named_by_its_number() {
        for (line, cause) in [
            (r#"{"hash_ids": [1,"#, "EOF"),
            (r#"{"ids": [1]}"#, "missing field `hash_ids`"),
            (r#"{"hash_ids": ["a"]}"#, "invalid number"),
            (r#"{"hash_ids": [1.5]}"#, "expected"),
        ] {
            let text = format!("{{\"hash_ids\": [1]}}\n\n{line}\n");
            let error = Trace::parse(&text).err().unwrap().to_string();
            assert!(error.starts_with("line 3, column ") && error.contains(cause), "{error}");
        }
        assert!(Trace::parse("\n").err().unwrap().to_string().contains("no blocks"));
    }
}
