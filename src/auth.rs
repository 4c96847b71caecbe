//! Who a client is: from its login to a [`Principal`], which also says which login each broker gets.

mod principal;
mod throttle;
mod token;

pub use principal::{LoginError, Principal};
pub use throttle::Throttle;
