//! Follows every way that a change can go, from route to route.
//!
//! A change never returns to a database that it has been through, so rings are sound. Two ways from one
//! database to another are not: its changes would be applied there twice.

use crate::cluster::{LoadMode, Place, Route};
use crate::error::ConfigError;
use std::collections::{BTreeMap, HashMap};

/// A mistake, and the route to point at.
pub(crate) type Refusal = (usize, ConfigError);

struct Graph<'r> {
    routes: &'r [Route],
    /// The routes from each database.
    leaving: BTreeMap<&'r str, Vec<usize>>,
    /// Each route's flow, by number.
    flows: Vec<usize>,
    /// Whether two flows may take the same table.
    overlaps: Vec<Vec<bool>>,
}

impl<'r> Graph<'r> {
    fn new(routes: &'r [Route]) -> Self {
        let (mut leaving, mut firsts, mut flows) = (BTreeMap::<_, Vec<_>>::new(), Vec::<&Route>::new(), Vec::new());
        for (index, route) in routes.iter().enumerate() {
            leaving.entry(route.id.from.as_str()).or_default().push(index);
            firsts.extend(firsts.last().is_none_or(|last| last.id.flow != route.id.flow).then_some(route));
            flows.push(firsts.len() - 1);
        }
        let reaches: Vec<_> = firsts.iter().map(|route| route.reach()).collect();
        let overlaps = reaches.iter().map(|a| reaches.iter().map(|b| a.may_overlap(b)).collect()).collect();
        Self { routes, leaving, flows, overlaps }
    }

    fn overlap(&self, a: usize, b: usize) -> bool {
        self.overlaps[self.flows[a]][self.flows[b]]
    }

    /// The routes from `database` that may take a table which all of `way` take.
    fn onward<'g>(&'g self, database: &str, way: &'g [usize]) -> impl Iterator<Item = usize> + use<'g, 'r> {
        let leaving = self.leaving.get(database).into_iter().flatten().copied();
        leaving.filter(|&next| way.iter().all(|&earlier| self.overlap(earlier, next)))
    }

    fn passed(&self, way: &[usize]) -> Vec<&'r str> {
        way.iter().map(|&route| self.routes[route].id.from.as_str()).collect()
    }

    fn describe(&self, way: &[usize]) -> String {
        way.iter().map(|&route| self.routes[route].id.to_string()).collect::<Vec<_>>().join(", then ")
    }

    /// Every way from `origin`, shortest first.
    fn ways(&self, origin: &str) -> Result<Vec<Vec<usize>>, Refusal> {
        let mut ways: Vec<Vec<usize>> = self.onward(origin, &[]).map(|route| vec![route]).collect();
        let (mut arrivals, mut next) = (HashMap::<&str, Vec<usize>>::new(), 0);
        while let Some(way) = ways.get(next).cloned() {
            let last = way[way.len() - 1];
            let (here, passed) = (self.routes[last].id.to.as_str(), self.passed(&way));
            let earlier = arrivals.entry(here).or_default();
            let may_repeat = |a: usize, b: usize| self.overlap(a, b) && !self.routes[a].is_split_from(&self.routes[b]);
            let is_twin = |other: &&Vec<usize>| other.iter().all(|&a| way.iter().all(|&b| may_repeat(a, b)));
            if let Some(twin) = earlier.iter().map(|&index| &ways[index]).find(is_twin) {
                let (first, second) = (self.describe(twin), self.describe(&way));
                let message =
                    format!("changes from `{origin}` would reach `{here}` twice: by {first}; and by {second}");
                let help =
                    "remove one of the two, or give them `tables` that have none in common or that hash_range splits";
                return Err((last, ConfigError::new(message, help)));
            }
            earlier.push(next);
            let onward = self.onward(here, &way).filter(|&route| self.routes[route].may_pass(passed.iter().copied()));
            ways.extend(onward.map(|route| [&way[..], &[route]].concat()));
            next += 1;
        }
        Ok(ways)
    }

    /// The one-way route that leads from the end of `way` back to its start.
    fn closing(&self, way: &[usize]) -> Option<usize> {
        let (origin, here) = (&self.routes[*way.first()?].id.from, &self.routes[*way.last()?].id.to);
        self.onward(here, way)
            .find(|&route| self.routes[route].id.to == *origin && self.routes[route].peering.is_none())
    }

    fn check_peers(&self) -> Result<(), Refusal> {
        for leaving in self.leaving.values() {
            let mut groups: Vec<usize> =
                leaving.iter().copied().filter(|&r| self.routes[r].peering.is_some()).collect();
            groups.dedup_by_key(|route| self.flows[*route]);
            for (nth, &later) in groups.iter().enumerate() {
                if let Some(&earlier) = groups[..nth].iter().find(|&&earlier| self.overlap(earlier, later)) {
                    let (a, b) = (&self.routes[earlier].id, &self.routes[later].id);
                    let message =
                        format!("`{}` would be a peer for the same tables in flows {} and {}", a.from, a.flow, b.flow);
                    let help = "put all the peers in one flow, or give the flows `tables` that have none in common";
                    return Err((later, ConfigError::new(message, help)));
                }
            }
        }
        Ok(())
    }
}

/// Gives each route its [`Place`], and settles which route of a ring does not load.
pub(crate) fn trace(routes: &mut [Route]) -> Result<(), Refusal> {
    let graph = Graph::new(routes);
    graph.check_peers()?;
    let mut ways = Vec::new();
    for origin in graph.leaving.keys() {
        ways.extend(graph.ways(origin)?);
    }

    // A ring's rows start out in one database, and must not be loaded back into it.
    let mut loads: Vec<LoadMode> = routes.iter().map(|route| route.load).collect();
    for way in &ways {
        let Some(closing) = graph.closing(way) else { continue };
        let ring = [&way[..], &[closing]].concat();
        if ring.iter().any(|&route| loads[route] == LoadMode::None) {
            continue;
        }
        let is_default = |route: &usize| loads[*route] == LoadMode::Empty && routes[*route].peering.is_none();
        let last = ring.iter().copied().filter(is_default).max().ok_or_else(|| {
            let message =
                format!("each database of a ring would be loaded from the one before: {}", graph.describe(&ring));
            (closing, ConfigError::new(message, "set load = \"none\" on the flow into the database that has the rows"))
        })?;
        loads[last] = LoadMode::None;
    }

    let mut places = vec![Place::default(); routes.len()];
    for way in &ways {
        let Some((&last, before)) = way.split_last() else { continue };
        before.iter().for_each(|&route| places[route].is_forwarded = true);
        graph.closing(way).into_iter().for_each(|route| places[route].closes_ring = loads[route] == LoadMode::None);
        places[last].hops = places[last].hops.max(way.len());
        let (origin, load_path) = (&routes[way[0]].id.from, &mut places[last].load_path);
        if before.iter().all(|&route| loads[route] != LoadMode::None) && !load_path.contains(origin) {
            load_path.insert(if before.is_empty() { load_path.len() } else { 0 }, origin.clone());
        }
    }
    for (index, route) in routes.iter().enumerate() {
        for next in graph.onward(&route.id.to, &[index]) {
            places[index].is_marked = true;
            places[next].fed_by.push(index);
            places[next].awaits_tables |=
                route.peering.as_ref().map_or(loads[index] != LoadMode::None, |peering| peering.seed != route.id.to);
        }
        let shares = |(other, sharer): &(usize, &Route)| {
            sharer.id.to == route.id.to && *other != index && route.peering.is_none() && graph.overlap(index, *other)
        };
        let sharers = || routes.iter().enumerate().filter(shares).map(|(_, sharer)| sharer);
        places[index].shares_target_with = sharers().map(|sharer| sharer.id.clone()).collect();
        let is_split = |sharer: &&Route| route.selection.may_overlap(&sharer.selection) && route.is_split_from(sharer);
        places[index].split_with = sharers().filter(is_split).map(|sharer| sharer.id.clone()).collect();
    }
    for ((route, place), load) in routes.iter_mut().zip(places).zip(loads) {
        (route.place, route.load) = (place, load);
    }
    Ok(())
}
