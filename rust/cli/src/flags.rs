//! Command lines as gflags reads them: `-flag value`, `--flag=value`, `-switch`, `-noswitch`, in any order.

use std::collections::HashMap;
use std::path::Path;
use std::str::FromStr;

use ferrocaffe_engine::{Result, ensure, error};

pub struct Flag {
    pub name: &'static str,
    /// What the help shows for the value. A switch has none.
    pub value: Option<&'static str>,
    pub default: &'static str,
    pub help: &'static str,
}

impl Flag {
    pub const fn new(name: &'static str, value: &'static str, default: &'static str, help: &'static str) -> Flag {
        Flag { name, value: Some(value), default, help }
    }

    pub const fn switch(name: &'static str, help: &'static str) -> Flag {
        Flag { name, value: None, default: "", help }
    }
}

#[derive(Debug, Default)]
pub struct Arguments {
    values: HashMap<&'static str, String>,
    pub positional: Vec<String>,
}

impl Arguments {
    pub fn parse(words: &[String], flags: &[&Flag]) -> Result<Arguments> {
        let (mut arguments, mut words) = (Arguments::default(), words.iter());
        let find = |name: &str| flags.iter().find(|flag| flag.name == name.replace('-', "_"));
        while let Some(word) = words.next() {
            if word == "--" {
                arguments.positional.extend(words.by_ref().cloned());
                break;
            }
            let Some(body) = word.strip_prefix("--").or(word.strip_prefix('-')).filter(|body| !body.is_empty()) else {
                arguments.positional.push(word.clone());
                continue;
            };
            let (name, attached) = body.split_once('=').map_or((body, None), |(name, value)| (name, Some(value)));
            let negated = name.strip_prefix("no").and_then(find).filter(|flag| flag.value.is_none());
            let (flag, value) = match (find(name), negated, attached) {
                (Some(flag), _, _) if flag.value.is_none() => (flag, switch_value(name, attached.unwrap_or("true"))?),
                (Some(flag), _, Some(value)) => (flag, value),
                (Some(flag), _, None) => {
                    (flag, words.next().ok_or_else(|| error!(InvalidArgument, "-{name} needs a value"))?.as_str())
                }
                (None, Some(flag), None) => (flag, ""),
                _ => return Err(error!(InvalidArgument, "unknown flag -{name}")),
            };
            arguments.values.insert(flag.name, value.to_owned());
        }
        Ok(arguments)
    }

    /// The flag's value or default, unless that is empty.
    pub fn optional(&self, flag: &Flag) -> Option<&str> {
        Some(self.values.get(flag.name).map_or(flag.default, String::as_str)).filter(|value| !value.is_empty())
    }

    pub fn required(&self, flag: &Flag) -> Result<&str> {
        let value = flag.value.unwrap_or_default();
        self.optional(flag).ok_or_else(|| error!(InvalidArgument, "-{} {value} is needed", flag.name))
    }

    pub fn is_on(&self, flag: &Flag) -> bool {
        self.optional(flag).is_some()
    }

    pub fn number<T: FromStr>(&self, flag: &Flag) -> Result<T> {
        whole_number(self.required(flag)?, &format!("-{}", flag.name))
    }

    /// A whole number or a fraction, as `T` is, if the flag is given.
    pub fn optional_number<T: FromStr>(&self, flag: &Flag) -> Result<Option<T>> {
        let refusal = |value| error!(InvalidArgument, "-{} takes a number in range, not \"{value}\"", flag.name);
        self.optional(flag).map(|value| value.trim().parse().map_err(|_| refusal(value))).transpose()
    }

    /// The items of a comma-separated value.
    pub fn list(&self, flag: &Flag) -> Vec<String> {
        self.optional(flag).map(comma_separated).unwrap_or_default()
    }

    /// The positional arguments, which must be `N`.
    pub fn exactly<const N: usize>(&self) -> Result<[&str; N]> {
        let given = self.positional.len();
        ensure!(given == N, InvalidArgument, "expected {N} arguments besides flags, but got {:?}", self.positional);
        Ok(std::array::from_fn(|index| self.positional[index].as_str()))
    }
}

pub fn comma_separated(value: &str) -> Vec<String> {
    value.split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
}

pub fn whole_number<T: FromStr>(value: &str, name: &str) -> Result<T> {
    value.trim().parse().map_err(|_| error!(InvalidArgument, "{name} takes a whole number in range, not \"{value}\""))
}

/// The path of a file to write. It may have no other extension, so that a slip does not overwrite a model.
pub fn output_path<'a>(name: &'a str, extension: &str) -> Result<&'a Path> {
    let fits = Path::new(name).extension().is_none_or(|given| given.eq_ignore_ascii_case(extension));
    ensure!(fits, InvalidArgument, "the file to write is \"{name}\", but its name must end in .{extension}");
    Ok(Path::new(name))
}

/// A switch that is off is stored as an empty value.
fn switch_value(name: &str, value: &str) -> Result<&'static str> {
    match value.to_lowercase().as_str() {
        "1" | "t" | "true" | "y" | "yes" => Ok("true"),
        "0" | "f" | "false" | "n" | "no" => Ok(""),
        _ => Err(error!(InvalidArgument, "-{name} takes true or false, not \"{value}\"")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COUNT: Flag = Flag::new("the_count", "N", "50", "");
    const GRAY: Flag = Flag::switch("gray", "");

    fn parse(line: &str) -> Result<Arguments> {
        Arguments::parse(&line.split_whitespace().map(String::from).collect::<Vec<_>>(), &[&COUNT, &GRAY])
    }

    #[test]
    fn every_spelling_of_gflags_is_read() {
        for line in
            ["a -the_count -3 -gray b", "--the_count=-3 --gray=YES a b", "-the-count=1 -gray -the_count -3 a -- b"]
        {
            let arguments = parse(line).unwrap();
            assert_eq!((arguments.number(&COUNT), arguments.is_on(&GRAY)), (Ok(-3), true), "{line}");
            assert_eq!(arguments.exactly(), Ok(["a", "b"]));
        }
        for line in ["", "-gray -nogray", "--gray=false", "-- -gray"] {
            let arguments = parse(line).unwrap();
            assert_eq!((arguments.number(&COUNT), arguments.is_on(&GRAY)), (Ok(50), false), "{line}");
        }
    }

    #[test]
    fn mistakes_name_the_flag() {
        for (line, fact) in
            [("-grey", "-grey"), ("-the_count", "needs a value"), ("-gray=2", "-gray"), ("-nothe_count", "unknown")]
        {
            assert!(parse(line).unwrap_err().to_string().contains(fact), "{line}");
        }
        assert!(parse("-the_count x").unwrap().number::<i32>(&COUNT).unwrap_err().to_string().contains("-the_count"));
    }
}
