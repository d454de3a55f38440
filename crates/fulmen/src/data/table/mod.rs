//! Model inputs from CSV and Parquet tables.
//!
//! A [`Frame`] holds a file's cells. A [`Schema`] is fitted on the training rows and defines how
//! cells are encoded. Store the schema in your `DataInfo`, so that checkpoints keep it, and use it
//! for every later file. `docs/tables.md` lists the rules.
//!
//! ```
//! use fulmen::data::table::{ColumnRoles, Format, Frame, Schema};
//! use fulmen::prelude::*;
//! # let directory = tempfile::tempdir()?; let path = directory.path().join("fruit.csv");
//! std::fs::write(&path, "weight;colour;fruit\n120,5;red;apple\n98,0;yellow;banana\n")?;
//!
//! let mut frame = Frame::read(&path, &Format::default(), &["fruit"])?;
//! let schema = Schema::fit(&mut frame, &ColumnRoles::new("fruit"), &[0, 1])?;
//! assert_eq!((schema.width(), schema.class_names()), (3, &["apple".into(), "banana".into()][..]));
//! let loader = DataLoader::new(schema.samples(&frame)?, 2);
//! # Result::<()>::Ok(())
//! ```

mod categories;
mod column;
mod csv;
mod dates;
mod fit;
mod frame;
mod limits;
mod numbers;
mod options;
#[cfg(feature = "parquet")]
mod parquet;
mod rows;
mod schema;
mod totals;

pub use dates::DateOrder;
pub use frame::Frame;
pub use numbers::DecimalMark;
pub use options::{ColumnRoles, Format, Goal};
pub use rows::Rows;
pub use schema::Schema;
