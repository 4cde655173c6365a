//! Counts a visit in the store whose URL is its argument, and keeps the store open until its stdin ends.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let store = store::open(&std::env::args().nth(1).ok_or("give a URL")?)?;
    let visit = store.get("visits")?.map_or(0, |visits| visits[0]) + 1;
    store.set("visits", &[visit])?;
    println!("visit {visit}");
    std::io::read_to_string(std::io::stdin())?;
    Ok(())
}
