//! Puts one order for each argument.

#[tokio::main]
async fn main() -> Result<(), keelmq_client::Error> {
    let server = std::env::var("KEELMQ_SERVER").unwrap_or("localhost:1414".into());
    let client = keelmq_client::connect(&server).await?;
    let orders = client.queue("ORDERS").await?;
    for product in std::env::args().skip(1) {
        // The order is on disk when `put` returns.
        orders.put(product.clone()).await?;
        println!("Ordered {product}");
    }
    Ok(())
}
