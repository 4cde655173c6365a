//! The subjects of `rankrun bench`, and their options.

use clap::{Args, Subcommand};
use collective::Algorithm;

use super::{Hosts, Links, TIMES};
use crate::values;

#[derive(Debug, Subcommand)]
pub enum Bench {
    /// Time round trips between the first host and the last, directly and along the tree
    #[command(after_help = TIMES)]
    Pingpong(Overlay),
    /// Time a fence of all hosts, by algorithm and by the size of each host's data
    #[command(after_help = TIMES)]
    Fence(Overlay),
    /// Time a float32 sum by size, and the making of a context
    #[command(after_help = TIMES)]
    Allreduce {
        #[command(flatten)]
        plan: AllreduceOptions,
        #[command(flatten)]
        job: BenchJob,
    },
}

#[derive(Debug, Args)]
pub struct BenchJob {
    /// The number of ranks [default: one for each slot; 2 without hosts]
    #[arg(short = 'n', value_name = "N", value_parser = values::count)]
    pub ranks: Option<u32>,
    #[command(flatten)]
    pub hosts: Hosts,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Be one of the ranks
    #[arg(long, hide = true)]
    pub as_rank: bool,
    #[command(flatten)]
    pub links: Links,
}

#[derive(Debug, Args)]
pub struct Overlay {
    /// Sizes in bytes, or with K or M [default: 8,4K,256K,4M for pingpong; 0,64,4K,32K,256K for fence]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = message_size)]
    pub sizes: Vec<usize>,
    #[command(flatten)]
    pub hosts: Hosts,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub links: Links,
}

#[derive(Debug, Args)]
pub struct AllreduceOptions {
    /// auto, recursive-doubling, ring, halving-doubling, bcube or two-level
    #[arg(long, value_name = "NAME", default_value = "auto")]
    pub algorithm: Algorithm,
    /// Sizes in bytes, or with K, M or G
    #[arg(long, value_name = "LIST", default_value = "8,4K,256K,16M", value_delimiter = ',', value_parser = array_size)]
    pub sizes: Vec<usize>,
}

/// Bytes, or with K, M or G.
fn size(text: &str) -> Option<usize> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let shift =
        ["", "K", "M", "G"].iter().position(|unit| unit.eq_ignore_ascii_case(&text[digits.len()..]))?;
    digits.parse::<usize>().ok()?.checked_mul(1 << (10 * shift))
}

fn message_size(text: &str) -> Result<usize, String> {
    size(text)
        .filter(|&bytes| bytes <= 64 << 20)
        .ok_or_else(|| "give sizes up to 64M, such as 8,4K,1M".into())
}

fn array_size(text: &str) -> Result<usize, String> {
    let bytes = size(text).filter(|&bytes| bytes <= 1 << 30 && bytes.is_multiple_of(size_of::<f32>()));
    bytes.ok_or_else(|| "give multiples of 4 bytes up to 1G, such as 8,4K,16M".into())
}
