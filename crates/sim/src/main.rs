//! Runs one simulation, and prints its outcome as JSON.

use clap::Parser;
use rankrun_sim::{Counting, Model, simulate};

#[global_allocator]
static HEAP: Counting = Counting;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("{}", serde_json::to_string_pretty(&simulate(&Model::parse())?)?);
    Ok(())
}
