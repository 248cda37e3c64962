//! `check`: everything that would stop a route, found without changing anything.

use super::{Failure, Host, Outcome, say};
use crate::identity::{self, Credentials, Holder};
use crate::load::{check_distinct, chosen_tables, offers, plan};
use crate::manager::{SourceSite, TargetSite};
use serde::Serialize;
use std::collections::{BTreeMap, HashSet};
use trailgate_config::{Peering, Route};
use trailgate_databases::{Cancel, Findings, Survey, Target};
use trailgate_protocol::fault::{Fault, Recovery, printable};
use trailgate_protocol::link::RouteId;

const SHARING: &str = "Not shown: each shared table gets a version table and triggers, has its whole old rows logged, \
                       and has the sequences of its unique columns interleaved";

#[derive(clap::Args)]
pub(super) struct Options {
    /// Only this node's databases; by default, those of every node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Print the statements that `run` would use to set up
    #[arg(long, conflicts_with = "json")]
    sql: bool,
    /// Read every row of the sources, and name the values that their targets could not hold
    #[arg(long)]
    data: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Section {
    subject: String,
    problems: Vec<Fault>,
    /// Likely mistakes, which stop nothing.
    warnings: Vec<String>,
    notes: Vec<String>,
    sql: Vec<String>,
}

impl Section {
    fn of(subject: String, look: impl FnOnce(&mut Section) -> Result<(), Fault>) -> Self {
        let mut section = Section { subject, ..Section::default() };
        let outcome = look(&mut section);
        section.problems.extend(outcome.err());
        section
    }

    fn add(&mut self, findings: Findings) {
        self.problems.extend(findings.problems);
        self.sql.extend(findings.sql);
    }
}

/// Fails with every problem that the databases have.
pub(super) fn require_sound(host: &Host, cluster_id: &str) -> Outcome {
    let sections = check_databases(host, &host.nodes(None)?, cluster_id, false)?;
    sections
        .iter()
        .flat_map(|section| &section.warnings)
        .for_each(|warning| eprintln!("warning: {}", printable(warning)));
    let problems = sections.iter().flat_map(|section| section.problems.iter().map(move |fault| (section, fault)));
    // A broken history is left for the route to report, which knows how to mend it.
    let problems = problems.filter(|(_, fault)| fault.details().recovery != Recovery::Resync);
    let reports: Vec<String> = problems
        .map(|(section, fault)| {
            format!("{}: {fault}", printable(section.subject.split(" [").next().unwrap_or_default()))
        })
        .collect();
    if reports.is_empty() { Ok(()) } else { Err(Failure::Usage(reports.join("\n"))) }
}

pub(super) fn run(host: &Host, options: &Options) -> Outcome {
    let (cluster, nodes) = (&host.cluster, host.nodes(options.node.as_deref())?);
    let mut sections = vec![Section::of("certificates".into(), |section| {
        if options.node.is_none() && !identity::folder(cluster).exists() {
            section.notes.push(
                "there are none yet: `trailgate certs` writes them, and so does `trailgate run` with no --node".into(),
            );
            return Ok(());
        }
        section.problems.extend(nodes.iter().filter_map(|node| Credentials::read(cluster, &Holder::node(node)).err()));
        Ok(())
    })];
    let cluster_id = identity::cluster_id(cluster).unwrap_or_else(|_| "clusterid".into());
    sections.extend(check_databases(host, &nodes, &cluster_id, options.data)?);
    print(&sections, options);
    if sections.iter().all(|section| section.problems.is_empty()) { Ok(()) } else { Err(Failure::Reported(2)) }
}

fn check_databases(host: &Host, nodes: &[String], cluster_id: &str, reads_data: bool) -> Outcome<Vec<Section>> {
    let (cluster, mut databases, mut sections) = (&host.cluster, BTreeMap::new(), Vec::new());
    for node in nodes {
        databases.extend(host.databases_of(node)?);
    }
    let mut surveys = BTreeMap::new();
    for (name, database) in databases.iter().filter(|(name, _)| cluster.routes_from(name).next().is_some()) {
        sections.push(Section::of(format!("source {} [databases.{name}]", database.label()), |section| {
            if !database.exists() && cluster.is_loaded(name) {
                section.notes.push("it will be created".into());
                return Ok(());
            }
            let mut connected = database.source(&SourceSite::scope(cluster, cluster_id, name), &Cancel::default())?;
            section.add(connected.check()?);
            let (survey, _) = surveys.entry(name).or_insert((connected.survey()?, connected.identity()?));
            section.problems.extend(survey.refused.iter().map(|(_, fault)| fault.clone()));
            let mut routes: Vec<&Route> =
                cluster.routes_from(name).filter(|route| !route.place.awaits_tables).collect();
            routes.dedup_by_key(|route| &route.id.flow);
            routes.into_iter().for_each(|route| check_selection(route, survey, section));
            Ok(())
        }));
    }
    for (route, database) in cluster.routes.iter().filter_map(|route| Some((route, databases.get(&route.id.to)?))) {
        let RouteId { flow, from, to } = &route.id;
        let subject = match &route.peering {
            None if route.place.shares_target_with.is_empty() => {
                format!("target {} [databases.{to}]", database.label())
            }
            None => format!("target {} [databases.{to}], from {from}", database.label()),
            // One route speaks for each peer: the one from the seed, if it is not the seed.
            Some(peering) if peering.peers.iter().chain([&peering.seed]).rfind(|peer| *peer != to) == Some(from) => {
                format!("peer {} [databases.{to}], in flow {flow}", database.label())
            }
            Some(_) => continue,
        };
        sections.push(Section::of(subject, |section| {
            let mut target = database.target(&TargetSite::scope(cluster, cluster_id, route), &Cancel::default())?;
            section.add(target.check()?);
            if let (Some(peering), Some((own, _))) = (&route.peering, surveys.get(to)) {
                check_peer(route, peering, own, &mut *target, section)?;
            }
            check_target(route, &mut *target, surveys.get(from), section)?;
            let Some(((survey, _), source)) =
                surveys.get(from).zip(databases.get(from)).filter(|_| reads_data && section.problems.is_empty())
            else {
                return Ok(());
            };
            let mut source = source.source(&SourceSite::scope(cluster, cluster_id, from), &Cancel::default())?;
            let mut rows = 0;
            for offer in offers(route, survey).0 {
                rows += super::misfits::find(route, &offer, &mut *source, &mut *target, &mut section.problems)?;
            }
            section.notes.push(format!("{rows} rows were read and tried against the target's types"));
            Ok(())
        }));
    }
    Ok(sections)
}

fn check_selection(route: &Route, survey: &Survey, section: &mut Section) {
    section.problems.extend(route.check_names(&survey.names).err());
    let refusals: Vec<Fault> =
        chosen_tables(route, survey).1.into_iter().filter(|fault| !section.problems.contains(fault)).collect();
    section.problems.extend(refusals);
    let rules = route.peering.iter().flat_map(|peering| peering.patterns()).chain(route.mappings.patterns());
    let patterns = route.selection.tables.iter().flatten().chain(&route.selection.except).chain(rules);
    for idle in patterns.filter(|pattern| !survey.names.iter().any(|name| pattern.matches(name))) {
        section.warnings.push(format!("`{}` matches no table", idle.as_str()));
    }
    section.warnings.extend(
        route.mappings.idle_exclusions(&survey.tables).map(|idle| format!("`{idle}` in `exclude` matches no column")),
    );
}

/// `own` are the peer's own tables.
fn check_peer(
    route: &Route,
    peering: &Peering,
    own: &Survey,
    target: &mut dyn Target,
    section: &mut Section,
) -> Result<(), Fault> {
    let number = crate::peers::own_number(route, target)?;
    for definition in chosen_tables(route, own).0 {
        match target.check_sharing(&definition, peering.policy(&definition.table.name), number) {
            Ok(warnings) => section.warnings.extend(warnings),
            Err(fault) => section.problems.push(fault),
        }
    }
    Ok(())
}

fn check_target(
    route: &Route,
    target: &mut dyn Target,
    survey: Option<&(Survey, String)>,
    section: &mut Section,
) -> Result<(), Fault> {
    if let Some(peering) = &route.peering {
        section.sql.push(format!("-- {SHARING}"));
        if peering.seed == route.id.to {
            section.notes.push("if the flow is new, the other peers are loaded from this one".into());
            return survey.map_or(Ok(()), |(_, identity)| check_distinct(identity, target));
        }
    }
    let Some((survey, source_identity)) = survey else {
        section.notes.push("its tables were not checked against the source's, which was not read".into());
        return Ok(());
    };
    check_distinct(source_identity, target)?;
    let (progress, (tables, _)) = (target.progress()?, chosen_tables(route, survey));
    let (count, mut created, mut needs) = (tables.len(), 0, HashSet::new());
    let jobs = match &route.peering {
        None => plan(route, tables, &progress, target),
        Some(_) => crate::peers::plan(route, tables, &[], true, target)?,
    };
    for job in jobs {
        match job.map(|job| job.recipe) {
            Ok(Some(recipe)) => {
                created += 1;
                let missing = target.missing(&recipe.needs)?.into_iter().filter(|create| needs.insert(create.clone()));
                section.sql.extend(missing.chain(recipe.before_rows).chain(recipe.after_rows));
            }
            Ok(None) => {}
            // A peer's own table has been looked at already.
            Err(fault)
                if section.problems.iter().any(|known| {
                    known.details().cause == fault.details().cause
                        && route.peering.is_some()
                        && known.details().what == fault.details().what
                }) => {}
            Err(fault) => section.problems.push(fault),
        }
    }
    let more = if route.place.awaits_tables { ", and those that its source has yet to be given" } else { "" };
    section.notes.push(format!("{count} tables, of which {created} will be created{more}"));
    Ok(())
}

fn print(sections: &[Section], options: &Options) {
    let problems: usize = sections.iter().map(|section| section.problems.len()).sum();
    if options.json {
        return say(format_args!("{:#}", serde_json::json!({ "ok": problems == 0, "checks": sections })));
    }
    // With --sql, standard output is a script, and all else goes beside it.
    let report = |line: String| if options.sql { eprintln!("{line}") } else { say(line) };
    for section in sections {
        report(format!(
            "{:<7} {}",
            if section.problems.is_empty() { "ok" } else { "PROBLEM" },
            printable(&section.subject)
        ));
        let lines = section
            .warnings
            .iter()
            .chain(&section.notes)
            .map(|note| printable(note))
            .chain(section.problems.iter().map(Fault::to_string));
        lines.for_each(|text| report(format!("        {}", text.replace('\n', "\n        "))));
        if options.sql && !section.sql.is_empty() {
            say(format_args!("-- {}", printable(&section.subject)));
            section.sql.iter().for_each(|statement| say(format_args!("{statement};")));
        }
    }
}
