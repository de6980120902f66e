//! Ships the orders for the products that its arguments name, and fails on any other.

use std::time::Duration;

use tokio::time::timeout;

#[tokio::main]
async fn main() -> Result<(), keelmq_client::Error> {
    let in_stock: Vec<String> = std::env::args().skip(1).collect();
    let server = std::env::var("KEELMQ_SERVER").unwrap_or("localhost:1414".into());
    let client = keelmq_client::connect(&server).await?;
    let mut orders = client.queue("ORDERS").await?.consume().await?;
    while let Ok(order) = timeout(Duration::from_secs(2), orders.receive()).await {
        let order = order?;
        let product = String::from_utf8_lossy(order.body()).into_owned();
        if in_stock.contains(&product) {
            println!("Shipped {product}");
            order.ack().await?;
        } else {
            println!("Cannot ship {product}");
            order.backout().await?;
        }
    }
    Ok(())
}
