//! Prints the id and the signature of each public item in a rustdoc JSON file.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("name a rustdoc JSON file")?;
    let api = public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?;
    api.items().for_each(|item| println!("{} {item}", item.id().0));
    Ok(())
}
