//! Versions, and the text in which they travel.

use std::cmp::Ordering;
use std::fmt;

/// Stands in for the versions of a change that should have had some.
pub const UNVERSIONED: &str = "?";

/// Ends `seen` on the peer whose database chose the row's key.
pub const GENERATED: &str = ",generated";

/// Engines compute ranks in their own number types, so integers and doubles compare exactly here.
#[derive(Debug, Clone, Copy)]
pub enum Rank {
    Lowest,
    Integer(i64),
    /// Never a whole number that fits the variant above.
    Real(f64),
}

impl Rank {
    pub fn parse(text: &str) -> Option<Self> {
        if text.is_empty() || text == "NULL" {
            return Some(Rank::Lowest);
        }
        let whole = text.split_once('.').filter(|(_, decimals)| decimals.bytes().all(|digit| digit == b'0'));
        whole.map_or(text, |(whole, _)| whole).parse().map(Rank::Integer).ok().or_else(|| {
            let real: f64 = text.parse().ok()?;
            let fits = real.fract() == 0.0 && (i64::MIN as f64..i64::MAX as f64).contains(&real);
            Some(if fits { Rank::Integer(real as i64) } else { Rank::Real(real) })
        })
    }
}

impl Ord for Rank {
    fn cmp(&self, other: &Self) -> Ordering {
        match (*self, *other) {
            (Rank::Lowest, Rank::Lowest) => Ordering::Equal,
            (Rank::Lowest, _) => Ordering::Less,
            (Rank::Integer(a), Rank::Integer(b)) => a.cmp(&b),
            (Rank::Real(a), Rank::Real(b)) => a.total_cmp(&b),
            // Only the highest integers round to a real that they are not.
            (Rank::Integer(a), Rank::Real(b)) => (a as f64).total_cmp(&b).then(Ordering::Less),
            (_, Rank::Lowest | Rank::Integer(_)) => other.cmp(self).reverse(),
        }
    }
}

impl PartialOrd for Rank {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Rank {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Rank {}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Rank::Lowest => Ok(()),
            Rank::Integer(rank) => rank.fmt(f),
            Rank::Real(rank) => rank.fmt(f),
        }
    }
}

/// Ordered by its fields in turn. A row with no version is below them all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version<'a> {
    pub rank: Rank,
    /// The writer's clock, or one more than the version that it replaced if that is later.
    pub unix_micros: i64,
    pub origin: &'a str,
}

/// A version, and what its peer's version table held beside it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Versioned<'a> {
    pub version: Version<'a>,
    /// The latest write of each peer that this one descends from, as `london=17,tokyo=25`. It tells a
    /// conflict from a hand-off, and has no say in who wins.
    pub seen: &'a str,
    /// What the delta columns held when the key was last deleted, with commas between.
    pub totals: &'a str,
}

fn entries(seen: &str) -> impl Iterator<Item = (&str, &str)> {
    seen.split(',').filter_map(|entry| entry.split_once('='))
}

impl<'a> Versioned<'a> {
    /// Rank, time, origin, `seen` and totals with one space between.
    #[inline]
    pub fn parse(text: &'a str) -> Option<Self> {
        let mut words = text.split(' ');
        let (rank, unix_micros) = (Rank::parse(words.next()?)?, words.next()?.parse().ok()?);
        let version = Version { rank, unix_micros, origin: words.next()? };
        Some(Self { version, seen: words.next()?, totals: words.next()? })
    }

    /// Whether the database chose the key, by a rule that cannot avoid other peers' keys.
    pub(super) fn is_generated(&self) -> bool {
        self.seen.ends_with(GENERATED)
    }

    pub(super) fn descends_from(&self, earlier: &Version<'_>) -> bool {
        let covers = |(origin, micros): (&str, &str)| {
            origin == earlier.origin && micros.parse().is_ok_and(|micros: i64| micros >= earlier.unix_micros)
        };
        self.version.origin == earlier.origin || entries(self.seen).any(covers)
    }

    /// What a receiver stores as `seen`. It includes this write, so that triggers need only copy it.
    pub fn lineage(&self) -> String {
        let own = (self.version.origin, &*itoa::Buffer::new().format(self.version.unix_micros).to_owned());
        let mut lineage = [own.0, "=", own.1].concat();
        for (origin, micros) in entries(self.seen).filter(|(origin, _)| *origin != own.0) {
            lineage.extend([",", origin, "=", micros]);
        }
        lineage
    }
}
