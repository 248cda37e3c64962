use crate::{Cluster, LoadMode, Pattern, STARTER, Selection};
use secrecy::ExposeSecret;
use trailgate_protocol::schema::TableName;

fn parse(text: &str) -> Result<Cluster, String> {
    Cluster::parse("cluster.toml", text, "/cluster".into()).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_refused(text: &str, expected: &[&str]) -> String {
    let message = parse(text).unwrap_err();
    assert!(expected.iter().all(|part| message.contains(part)), "{message}");
    message
}

fn table(schema: &str, name: &str) -> TableName {
    TableName { schema: schema.into(), name: name.into(), in_default_schema: schema == "public" }
}

#[test]
fn the_starter_file_plans_one_route_however_it_is_saved() {
    for text in [STARTER.to_owned(), format!("\u{feff}{}", STARTER.replace('\n', "\r\n"))] {
        let cluster = parse(&text).unwrap();
        assert_eq!(cluster.routes.iter().map(|route| route.id.key()).collect::<Vec<_>>(), ["main.shop.reports"]);
        assert_eq!(cluster.address("east").unwrap().as_deref(), Some("127.0.0.1:7809"));
        assert_eq!(cluster.data_dir("west").unwrap(), std::path::Path::new("/cluster/data/west"));
    }
    assert_eq!(parse(&format!("{STARTER}load = ' Merge'")).unwrap().routes[0].load, LoadMode::Merge);
}

#[test]
fn a_misspelling_shows_its_line_and_the_likely_word() {
    assert_refused(&STARTER.replace("address =", "adress ="), &["cluster.toml:5", "did you mean `address`?"]);
    assert_refused(&STARTER.replace("to = \"reports\"", "to = \"report\""), &["to = \"report\"", "`reports`?"]);
    assert_refused(&format!("{STARTER}load = 'replase'"), &["`replace`?"]);
}

#[test]
fn what_is_not_built_is_refused() {
    let lines = [
        "delay = '1h'",
        "on_error = 'park'",
        "ddl = 'follow'",
        "source_column = 's'",
        "peers = []",
        "table.t.where = 'x'",
    ];
    for line in lines {
        assert_refused(&format!("{STARTER}{line}"), &["not supported by this release"]);
    }
    assert_refused(&format!("{STARTER}[flows.back]\nfrom = 'reports'\nto = 'shop'"), &["a chain or a loop"]);
}

#[test]
fn routes_that_cannot_work_are_refused() {
    assert_refused(&STARTER.replace("address =", "# "), &["neither can dial"]);
    assert_refused(
        &format!("{STARTER}[flows.again]\nfrom = 'shop'\nto = 'reports'"),
        &["twice", "flow main", "flow again"],
    );
    assert_refused(&STARTER.replace(":7809", ""), &["a host and a port"]);
}

#[test]
fn no_message_shows_a_password() {
    let urls = [
        "\"postgres://me:hunter2@host/db",
        "postgres://me:hunter2@host/db",
        "\"postgres://me:p@ss/hunter2@host/db\" x",
        "\"postgres://host/db?password=hunter2\" x",
        "\"host=h password = hunter2\" x",
        "\"postgres://me:hunter2",
        "\"sqlite:a\"\npassword = \"hunter2\"",
    ];
    for url in urls {
        let message = assert_refused(&STARTER.replace("\"sqlite:reports.db\"", url), &["cluster.toml:1"]);
        assert!(!message.contains("hunter2"), "{message}");
    }
    let cluster = parse(&STARTER.replace("sqlite:reports.db", "postgres://me:hunter2@host/db")).unwrap();
    assert!(!format!("{cluster:?}").contains("hunter2"));
}

#[test]
fn variables_are_expanded_only_when_used_and_passwords_are_escaped() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("secret"), "p@ss/w%rd\r\n").unwrap();
    let text = STARTER
        .replace("sqlite:reports.db", "postgres://me:${file:secret}@host/db")
        .replace("sqlite:shop.db", "${NOT_SET_HERE}");
    let cluster = Cluster::parse("cluster.toml", &text, folder.path().into()).unwrap();
    assert_eq!(cluster.url("reports").unwrap().expose_secret(), "postgres://me:p%40ss%2Fw%25rd@host/db");
    assert!(cluster.url("shop").unwrap_err().to_string().contains("NOT_SET_HERE is not set"));
}

#[test]
fn patterns_choose_tables() {
    let matches =
        |pattern: &str, schema: &str, name: &str| Pattern::parse(pattern).unwrap().matches(&table(schema, name));
    assert!(matches("Orders", "public", "orders") && !matches("orders", "sales", "orders"));
    assert!(matches("sales.*", "sales", "x") && !matches("sales.*", "public", "x"));
    assert!(matches("\"A.b*\"", "public", "A.b*") && !matches("\"A.b*\"", "public", "a.b*"));
    assert!(["", "a.b.c", "\"a", "a, b", "a."].iter().all(|text| Pattern::parse(text).is_err()));

    let selection = Selection { tables: Some(vec![Pattern::parse("ordrs").unwrap()]), except: Vec::new() };
    assert!(selection.check_names(&[table("public", "orders")]).unwrap_err().to_string().contains("mean orders?"));
}
