//! The comparisons of one value with a literal, of which most conditions are made.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use cedar_policy_core::ast::{BinaryOp, Expr, ExprKind, Literal, Var};
use smol_str::SmolStr;

use super::reads::path_of;
use crate::json::Scaled;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bound {
    /// An integer, or a decimal in ten-thousandths.
    Number(i128),
    /// A string, or an entity as it is written.
    Text(String),
}

/// It holds when the value at `path` stands in one of these orders to one of the bounds.
pub(super) struct Comparison {
    pub path: Vec<SmolStr>,
    pub orders: &'static [Ordering],
    pub bounds: Vec<Bound>,
}

pub(super) fn of(condition: &Expr) -> Vec<(Vec<SmolStr>, Bound)> {
    let all = condition.subexpressions().filter_map(Comparison::of);
    all.flat_map(|it| it.bounds.into_iter().map(move |bound| (it.path.clone(), bound))).collect()
}

impl Comparison {
    pub fn of(expr: &Expr) -> Option<Self> {
        let (name, left, right): (&str, &Expr, &Expr) = match expr.expr_kind() {
            ExprKind::BinaryApp { op: BinaryOp::Contains, arg1, arg2 } => {
                let ExprKind::Set(listed) = arg1.expr_kind() else { return None };
                let bounds = listed.iter().map(literal).collect::<Option<_>>()?;
                return Some(Self { path: variable(arg2)?, orders: &[Equal], bounds });
            }
            ExprKind::BinaryApp { op: BinaryOp::Eq, arg1, arg2 } => ("equal", arg1, arg2),
            ExprKind::BinaryApp { op: BinaryOp::Less, arg1, arg2 } => ("lessThan", arg1, arg2),
            ExprKind::BinaryApp { op: BinaryOp::LessEq, arg1, arg2 } => {
                ("lessThanOrEqual", arg1, arg2)
            }
            ExprKind::ExtensionFunctionApp { fn_name, args } => {
                (&fn_name.to_string(), args.first()?, args.get(1)?)
            }
            _ => return None,
        };
        let (orders, mirrored): (&[_], &[_]) = match name {
            "equal" => (&[Equal], &[Equal]),
            "lessThan" => (&[Less], &[Greater]),
            "lessThanOrEqual" => (&[Less, Equal], &[Greater, Equal]),
            "greaterThan" => (&[Greater], &[Less]),
            "greaterThanOrEqual" => (&[Greater, Equal], &[Less, Equal]),
            _ => return None,
        };
        let read = |value, bound, orders| {
            Some(Self { path: variable(value)?, orders, bounds: vec![literal(bound)?] })
        };
        read(left, right, orders).or_else(|| read(right, left, mirrored))
    }

    pub fn holds(&self, value: &Bound) -> bool {
        self.bounds.iter().any(|bound| self.orders.contains(&value.cmp(bound)))
    }
}

fn variable(expr: &Expr) -> Option<Vec<SmolStr>> {
    match expr.expr_kind() {
        // No attribute of the context has an empty name.
        ExprKind::Var(name) if *name != Var::Context => {
            Some(vec!["".into(), name.to_string().into()])
        }
        _ => path_of(expr),
    }
}

fn literal(expr: &Expr) -> Option<Bound> {
    match expr.expr_kind() {
        ExprKind::Lit(Literal::Long(number)) => Some(Bound::Number((*number).into())),
        ExprKind::Lit(Literal::String(text)) => Some(Bound::Text(text.to_string())),
        ExprKind::Lit(Literal::EntityUID(uid)) => Some(Bound::Text(uid.to_string())),
        ExprKind::ExtensionFunctionApp { fn_name, args } if fn_name.to_string() == "decimal" => {
            let Bound::Text(text) = literal(args.first()?)? else { return None };
            Scaled::parse(&text, 4)?.exact().map(Bound::Number)
        }
        _ => None,
    }
}
