//! The manual and the JSON Schema say what the parser does.

use serde_json::Value;
use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use trailgate_config::{Cluster, STARTER};

fn docs() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../docs")
}

fn parse(text: &str) -> Result<Cluster, String> {
    Cluster::parse("cluster.toml", text, "/".into()).map_err(|error| error.to_string())
}

#[test]
fn every_example_in_the_manual_is_a_cluster_file() {
    let databases = ["shop", "reports", "hub", "till-1", "till-2", "london", "tokyo", "austin"];
    let databases = databases.map(|name| format!("[databases.{name}]\nnode = 'n'\nurl = 'sqlite:{name}'\n")).concat();
    let mut examples = 0;
    for page in fs::read_dir(docs()).unwrap().map(|entry| entry.unwrap().path()) {
        let text = fs::read_to_string(&page).unwrap();
        for example in text.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()) {
            let rest = if example.contains("[nodes.") {
                String::new()
            } else {
                format!("[nodes.n]\naddress = 'h:1'\n{databases}")
            };
            let flow = if example.contains("\nto =") || example.contains("peers =") {
                ""
            } else {
                "[flows.main]\nfrom = 'shop'\nto = 'reports'\n"
            };
            parse(&format!("{rest}{flow}{example}")).unwrap_or_else(|error| panic!("{}: {error}", page.display()));
            examples += 1;
        }
    }
    assert!(examples >= 10, "only {examples} examples were found");
}

#[test]
fn the_schema_and_the_reference_have_every_key_and_choice() {
    let schema: Value = serde_json::from_str(&fs::read_to_string(docs().join("cluster.schema.json")).unwrap()).unwrap();
    let reference = fs::read_to_string(docs().join("cluster-file.md")).unwrap();
    // What the parser offers in place of nonsense is all that it knows.
    let offered = |text: &str| -> BTreeSet<String> {
        let message = parse(text).unwrap_err();
        let words = message.split_once("use one of:").unwrap_or_else(|| panic!("{message}")).1;
        words
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| !word.is_empty())
            .map(String::from)
            .collect()
    };
    let peers = STARTER.replace("from = \"shop\"\nto = \"reports\"", "peers = ['shop', 'reports']");
    let places = [
        ("", format!("@\n{STARTER}")),
        ("/definitions/node", format!("{STARTER}[nodes.n]\n@")),
        ("/definitions/database", format!("{STARTER}[databases.d]\n@")),
        ("/definitions/trail", format!("{STARTER}[databases.shop.trail]\n@")),
        ("/definitions/flow", format!("{STARTER}@")),
        ("/definitions/table", format!("{STARTER}table.t.@")),
        ("/definitions/column", format!("{STARTER}table.t.column.c.@")),
    ];
    for (pointer, file) in places {
        let properties = schema.pointer(pointer).unwrap()["properties"].as_object().unwrap();
        let mut known =
            offered(&file.replace("\n@", "\nzzzz = 1").replace(".@", ".zzzz = 1").replace("@\n", "zzzz = 1\n"));
        known.extend(if pointer.ends_with("table") {
            offered(&format!("{peers}table.t.zzzz = 1"))
        } else {
            BTreeSet::new()
        });
        assert_eq!(properties.keys().cloned().collect::<BTreeSet<_>>(), known, "in {pointer}");
        for (key, property) in properties {
            assert!(
                [format!("{key}`"), format!("{key}.")].iter().any(|key| reference.contains(key)),
                "the reference lacks {key}"
            );
            let Some(choices) = property["enum"].as_array() else { continue };
            let choices: BTreeSet<String> =
                choices.iter().filter_map(|choice| choice.as_str().map(String::from)).collect();
            assert_eq!(choices, offered(&format!("{}{key} = 'zzzz'", file.trim_end_matches('@'))), "for {key}");
        }
    }
}
