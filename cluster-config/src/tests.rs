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
    for line in ["ddl = 'follow'", "ddl = 'additive'"] {
        assert_refused(&format!("{STARTER}{line}"), &["not supported by this release"]);
    }
}

/// Databases `a` to `d`, `till-1` and `till-2` on one node, with these flows.
fn with_flows(flows: &[&str]) -> String {
    let databases = ["a", "b", "c", "d", "till-1", "till-2"]
        .map(|name| format!("[databases.{name}]\nnode = 'n'\nurl = 'sqlite:{name}'\n"));
    let flows = flows.iter().zip(1..).map(|(keys, nth)| format!("[flows.f{nth}]\n{}\n", keys.replace("; ", "\n")));
    format!("[nodes.n]\naddress = 'h:1'\n{}{}", databases.concat(), flows.collect::<String>())
}

fn planned(flows: &[&str]) -> Cluster {
    parse(&with_flows(flows)).unwrap()
}

#[test]
fn wildcards_and_lists_give_a_route_for_each_pair() {
    let cluster = planned(&["from = 'till-*'; to = ['a', 'b', 'a']; source_column = 'site'", "peers = ['c', 'd']"]);
    let keys: Vec<String> = cluster.routes.iter().map(|route| route.id.key()).collect();
    assert_eq!(keys, ["f1.till-1.a", "f1.till-1.b", "f1.till-2.a", "f1.till-2.b", "f2.c.d", "f2.d.c"]);
    assert_refused(&with_flows(&["from = 'shop-*'; to = 'a'"]), &["shop-*"]);
    assert_refused(&with_flows(&["from = 'till-*'; to = 'a'; load = 'replace'"]), &["overwrite", "source_column"]);
}

#[test]
fn two_paths_to_one_database_are_refused_and_both_named() {
    let diamond = ["from = 'a'; to = ['b', 'c']", "from = 'b'; to = 'd'", "from = 'c'; to = 'd'"];
    let both = ["from `a` would reach `d` twice", "flow f1, a to b, then flow f2, b to d", "flow f3, c to d"];
    let message =
        parse(&with_flows(&diamond)).unwrap_err().replace('│', " ").split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(both.iter().all(|part| message.contains(part)), "{message}");
    assert_refused(&with_flows(&["peers = ['a', 'b']", "from = ['a', 'b']; to = 'c'"]), &["twice"]);
    assert_refused(&with_flows(&["peers = ['a', 'b']", "peers = ['b', 'c']"]), &["a peer for the same tables"]);
    assert_refused(&with_flows(&["from = 'till-*'; to = 'a'", "from = 'till-1'; to = 'till-2'"]), &["twice"]);
}

#[test]
fn paths_that_share_no_table_are_not_two_paths() {
    let is_refused = |first: &str, second: &str| {
        parse(&with_flows(&[&format!("from = 'a'; to = 'b'; {first}"), &format!("from = 'a'; to = 'b'; {second}")]))
            .is_err()
    };
    let apart = [
        ("tables = 'x'", "tables = 'y'"),
        ("tables = 'x_*'", "tables = 'y_*'"),
        ("tables = 'sales.*'", "tables = 'x'"),
        ("tables = 'x*'", "except = 'x*'"),
        ("tables = 'x'", "except = 'public.x'"),
    ];
    let together = [
        ("tables = 'X'", "tables = 'public.x'"),
        ("tables = 'x*'", "tables = '*y'"),
        ("tables = 'x*'", "except = 'x?'"),
        ("tables = '\"X\"'", "tables = 'x'"),
        ("tables = 'x'", ""),
    ];
    assert_eq!(apart.map(|(first, second)| is_refused(first, second)), [false; 5]);
    assert_eq!(together.map(|(first, second)| is_refused(first, second)), [true; 5]);
}

#[test]
fn a_ring_is_not_loaded_back_into_its_start() {
    let cluster = planned(&["from = 'a'; to = 'b'", "from = 'b'; to = 'c'", "from = 'c'; to = 'a'"]);
    let plans: Vec<_> = cluster
        .routes
        .iter()
        .map(|route| (route.load, route.place.closes_ring, route.place.load_path.join(" "), route.place.hops))
        .collect();
    assert_eq!(
        plans,
        [
            (LoadMode::Empty, false, "a".into(), 2),
            (LoadMode::Empty, false, "a b".into(), 2),
            (LoadMode::None, true, "b c".into(), 2)
        ]
    );
    assert_refused(
        &with_flows(&["from = 'a'; to = 'b'; load = 'replace'", "from = 'b'; to = 'a'; load = 'merge'"]),
        &["ring", "load = \"none\""],
    );
}

#[test]
fn rules_are_read_for_the_flow_and_for_each_table() {
    let cluster = planned(&[
        "peers = ['a', 'b']; conflict = ' Prefer: b'; table.'acc*'.conflict = 'MAX:At'; table.'public.accounts'.delta = ['z', 'Balance']",
    ]);
    let peering = cluster.routes[0].peering.as_ref().unwrap();
    let on_sqlite = TableName { schema: "main".into(), name: "accounts".into(), in_default_schema: true };
    let policies =
        [table("public", "t"), table("public", "access"), on_sqlite].map(|name| peering.policy(&name).to_string());
    assert_eq!(policies, ["prefer:b", "max:at", "prefer:b with delta balance, z"]);
    let mistakes = [
        ("peers = ['a']", "two or more"),
        ("peers = ['a', 'b']; conflict = 'prefer:c'", "peer"),
        ("peers = ['a', 'b']; conflict = 'newest'", "not a conflict rule"),
        ("peers = ['a', 'b']; seed = 'c'", "peer"),
        ("peers = ['a', 'b']; to = 'c'", "no use between"),
        ("peers = ['a', 'b']; load = 'merge'", "different rows"),
        ("from = 'a'; to = 'b'; table.t.delta = 'v'", "no use without"),
    ];
    mistakes.iter().for_each(|(flow, complaint)| drop(assert_refused(&with_flows(&[flow]), &[complaint])));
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

#[test]
fn what_would_part_the_peers_is_refused() {
    let rules = [
        "where = 'x'",
        "exclude = ['x']",
        "set.x = '1'",
        "rename.x = 'y'",
        "target = 'u'",
        "history = true",
        "ignore = ['delete']",
        "on_missing = 'ignore'",
    ];
    for line in rules.map(|rule| format!("table.t.{rule}")).iter().map(String::as_str).chain(["on_error = 'park'"]) {
        assert_refused(&with_flows(&[&format!("peers = ['a', 'b']; {line}")]), &["different rows"]);
    }
    assert_refused(&with_flows(&["peers = ['a', 'b']; delay = '1h'"]), &["no use between `peers`"]);
}

#[test]
fn an_expression_that_cannot_be_read_shows_its_line() {
    let filtered = |sql: &str| format!("{STARTER}table.t.where = \"{sql}\"");
    for sql in ["a = ", "a = 'b", "a = 1; DROP TABLE t", "", &"(".repeat(100_000), &"a + ".repeat(100_000)] {
        assert_refused(&filtered(sql), &["cluster.toml:23", "expression"]);
    }
    let terms = |sql: &str| parse(&filtered(sql)).unwrap().routes[0].mappings.terms();
    assert_eq!(terms("a  in (1,2)\\r\\n and b"), terms("a IN (1, 2) AND b"));
    parse(&filtered(&format!("a IN ({}0)", "1, ".repeat(10_000)))).unwrap();
}

#[test]
fn a_hash_key_is_never_shown() {
    let message = assert_refused(&format!("{STARTER}hash_key = 'hunter2 hunter2 hunter2' x"), &["cluster.toml:23"]);
    let cluster = parse(&format!("{STARTER}hash_key = 'hunter2'")).unwrap();
    let refusal = cluster.routes[0].mappings.hash_key().err().unwrap();
    assert!(!format!("{message}{cluster:?}{refusal}").contains("hunter2"));
}

#[test]
fn a_table_has_one_list_of_copies_at_most() {
    let list = |name: &str| format!("[[flows.main.table.'{name}']]\n[[flows.main.table.'{name}']]\ntarget = 'old_*'\n");
    assert_refused(&format!("{STARTER}{}{}", list("*"), list("people")), &["both this list of copies"]);
    parse(&format!("{STARTER}{}{}", list("order*"), list("people"))).unwrap();
}
