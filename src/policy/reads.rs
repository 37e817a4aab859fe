//! Which parts of the context an expression reads.

use std::collections::BTreeSet;

use cedar_policy_core::ast::{Expr, ExprKind, Literal, UnaryOp, Var};
use smol_str::SmolStr;

/// A use of `context.a.b`, as its attributes.
#[derive(Debug)]
pub(super) struct Read {
    pub path: Vec<SmolStr>,
    /// The value is used, with all that it holds. Otherwise `has` only asks whether it is there.
    pub whole: bool,
}

impl Read {
    /// Whether a fault at `path` would change what this read sees.
    pub fn touches(&self, path: &[SmolStr]) -> bool {
        self.path.starts_with(path) || (self.whole && path.starts_with(&self.path))
    }
}

pub(super) fn of(expr: &Expr) -> Vec<Read> {
    let mut reads = Vec::new();
    collect(expr, &mut reads);
    reads
}

fn collect(expr: &Expr, reads: &mut Vec<Read>) {
    if let Some(path) = path_of(expr) {
        reads.push(Read { path, whole: true });
    } else if let Some(path) = tested_path(expr) {
        reads.push(Read { path, whole: false });
    } else {
        children(expr).into_iter().for_each(|child| collect(child, reads));
    }
}

/// The attributes of `context.a.b`.
pub(super) fn path_of(expr: &Expr) -> Option<Vec<SmolStr>> {
    match expr.expr_kind() {
        ExprKind::Var(Var::Context) => Some(Vec::new()),
        ExprKind::GetAttr { expr, attr } => Some([path_of(expr)?, vec![attr.clone()]].concat()),
        _ => None,
    }
}

/// The attributes of `context.a has b`.
pub(super) fn tested_path(expr: &Expr) -> Option<Vec<SmolStr>> {
    let (expr, attrs) = match expr.expr_kind() {
        ExprKind::HasAttr { expr, attr } => (expr, vec![attr.clone()]),
        ExprKind::ExtHasAttr { expr, attrs } => (expr, attrs.iter().cloned().collect()),
        _ => return None,
    };
    Some([path_of(expr)?, attrs].concat())
}

/// The value of a condition, where `leaf` knows the values of only some of its parts.
///
/// `leaf` is also told whether its part being true helps the whole to hold, starting from `sign`.
pub(super) fn settle(
    expr: &Expr,
    sign: Option<bool>,
    leaf: &mut dyn FnMut(&Expr, Option<bool>) -> Option<bool>,
) -> Option<bool> {
    let mut value = |expr, sign| settle(expr, sign, leaf);
    let settled_by = |decisive, values: [Option<bool>; 2]| match values {
        _ if values.contains(&Some(decisive)) => Some(decisive),
        [Some(_), Some(_)] => Some(!decisive),
        _ => None,
    };
    match expr.expr_kind() {
        ExprKind::Lit(Literal::Bool(constant)) => Some(*constant),
        ExprKind::And { left, right } => settled_by(false, [value(left, sign), value(right, sign)]),
        ExprKind::Or { left, right } => settled_by(true, [value(left, sign), value(right, sign)]),
        ExprKind::UnaryApp { op: UnaryOp::Not, arg } => {
            value(arg, sign.map(|sign| !sign)).map(|v| !v)
        }
        ExprKind::If { test_expr, then_expr, else_expr } => {
            let taken = if value(test_expr, None)? { then_expr } else { else_expr };
            value(taken, sign)
        }
        _ => leaf(expr, sign),
    }
}

fn children(expr: &Expr) -> Vec<&Expr> {
    match expr.expr_kind() {
        ExprKind::Lit(_) | ExprKind::Var(_) | ExprKind::Slot(_) | ExprKind::Unknown(_) => {
            Vec::new()
        }
        ExprKind::If { test_expr, then_expr, else_expr } => vec![test_expr, then_expr, else_expr],
        ExprKind::And { left, right } | ExprKind::Or { left, right } => vec![left, right],
        ExprKind::BinaryApp { arg1, arg2, .. } => vec![arg1, arg2],
        ExprKind::UnaryApp { arg: expr, .. }
        | ExprKind::GetAttr { expr, .. }
        | ExprKind::HasAttr { expr, .. }
        | ExprKind::ExtHasAttr { expr, .. }
        | ExprKind::Like { expr, .. }
        | ExprKind::Is { expr, .. } => vec![expr],
        ExprKind::ExtensionFunctionApp { args: list, .. } | ExprKind::Set(list) => {
            list.iter().collect()
        }
        ExprKind::Record(fields) => fields.values().collect(),
    }
}

/// All that some rules read, as a tree of attributes.
#[derive(Debug, Default)]
pub(super) struct Needs {
    whole: bool,
    attributes: Vec<(SmolStr, Needs)>,
}

impl Needs {
    pub fn add(&mut self, reads: &[Read]) {
        for read in reads {
            self.insert(&read.path, read.whole);
        }
    }

    fn insert(&mut self, path: &[SmolStr], whole: bool) {
        let Some((first, rest)) = path.split_first() else {
            self.whole |= whole;
            return;
        };
        if !self.attributes.iter().any(|(name, _)| name == first) {
            self.attributes.push((first.clone(), Self::default()));
        }
        for (_, inner) in self.attributes.iter_mut().filter(|(name, _)| name == first) {
            inner.insert(rest, whole);
        }
    }

    /// What is needed of an attribute, if anything is.
    pub fn of(&self, attribute: &str) -> Option<&Self> {
        if self.whole {
            return Some(self);
        }
        self.attributes.iter().find(|(name, _)| name == attribute).map(|(_, needs)| needs)
    }
}

/// The paths that a rule tests with `has`.
pub(super) fn tested(reads: &[Read]) -> BTreeSet<&[SmolStr]> {
    reads.iter().filter(|read| !read.whole).map(|read| read.path.as_slice()).collect()
}
