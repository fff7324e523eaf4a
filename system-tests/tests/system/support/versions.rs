//! Databases as the releases left them.

use sha2::{Digest, Sha256};

use super::database::Db;

#[derive(Clone, Copy)]
struct Release {
    /// The SHA-256 of the migration as `outbox migrate --print` writes it.
    checksum: &'static str,
    /// Rows in every state, as that release stored them.
    rows: &'static str,
}

/// Each released schema version, on PostgreSQL, MySQL and SQLite.
const RELEASES: [[Release; 3]; 2] = [
    [
        Release {
            checksum: "94b992b42716d83c9a8e0e47d9ed7d4ed1030768c3c2d90c7e7e1c996d634689",
            rows: include_str!("../../versions/1/postgres.sql"),
        },
        Release {
            checksum: "0b89b8364200e60627532ac413ffde3a1e683a2818d22028ba63fb6f7b40126c",
            rows: include_str!("../../versions/1/mysql.sql"),
        },
        Release {
            checksum: "898654e509c60dcab25e9d4b0c36fe7f5025ca3ebe0e346dc41e169ff6543daf",
            rows: include_str!("../../versions/1/sqlite.sql"),
        },
    ],
    [
        Release {
            checksum: "1f895743dbfeab04ea9d07df8336158644782d9e40dbc09271a67036f40ee831",
            rows: include_str!("../../versions/2/postgres.sql"),
        },
        Release {
            checksum: "c68e312c7a6e8b7a083d2dd2757d678c808579efbe8570be299a866baecbdb98",
            rows: include_str!("../../versions/2/mysql.sql"),
        },
        Release {
            checksum: "6b45000727eedd843453f7b3aa95215a25a8f9623a64c0badb2a375ed4575a06",
            rows: include_str!("../../versions/2/sqlite.sql"),
        },
    ],
];

impl Db {
    /// Makes the tables and rows of a released schema version. It fails if a released migration was edited.
    pub(crate) async fn restore_version(&self, version: usize) {
        for (earlier, releases) in RELEASES[..version].iter().enumerate() {
            let release = self.pick(*releases);
            let migration = self.migration(earlier + 1).await;
            let checksum = const_hex::encode(Sha256::digest(&migration));
            assert_eq!(checksum, release.checksum, "the released migration {} has changed", earlier + 1);
            self.sql(&format!("{migration}\n{}", release.rows)).await;
        }
    }

    async fn migration(&self, version: usize) -> String {
        let with_later = self.run(&format!("migrate --print --from {}", version - 1)).await.ok();
        let later = self.run(&format!("migrate --print --from {version}")).await.ok();
        with_later.trim().strip_suffix(later.trim()).unwrap().trim().to_owned()
    }
}
