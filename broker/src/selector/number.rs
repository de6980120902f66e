//! Arithmetic with Java's numeric promotion.

use std::cmp::Ordering;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Number {
    Int(i32),
    Long(i64),
    Float(f32),
    Double(f64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
}

/// Two numbers, widened to the same type.
enum Promoted {
    Int(i32, i32),
    Long(i64, i64),
    Float(f32, f32),
    Double(f64, f64),
}

impl Number {
    /// An `int` if it fits, as a literal is in Java.
    pub fn integer(value: i64) -> Self {
        i32::try_from(value).map_or(Self::Long(value), Self::Int)
    }

    fn as_long(self) -> Option<i64> {
        match self {
            Self::Int(value) => Some(value.into()),
            Self::Long(value) => Some(value),
            Self::Float(_) | Self::Double(_) => None,
        }
    }

    fn as_float(self) -> Option<f32> {
        match self {
            Self::Float(value) => Some(value),
            other => other.as_long().map(|value| value as f32),
        }
    }

    fn as_double(self) -> f64 {
        match self {
            Self::Int(value) => value.into(),
            Self::Long(value) => value as f64,
            Self::Float(value) => value.into(),
            Self::Double(value) => value,
        }
    }

    fn promote(self, other: Self) -> Promoted {
        if let (Self::Int(left), Self::Int(right)) = (self, other) {
            Promoted::Int(left, right)
        } else if let (Some(left), Some(right)) = (self.as_long(), other.as_long()) {
            Promoted::Long(left, right)
        } else if let (Some(left), Some(right)) = (self.as_float(), other.as_float()) {
            Promoted::Float(left, right)
        } else {
            Promoted::Double(self.as_double(), other.as_double())
        }
    }

    /// None if either is NaN.
    pub fn compare(self, other: Self) -> Option<Ordering> {
        match self.promote(other) {
            Promoted::Int(left, right) => left.partial_cmp(&right),
            Promoted::Long(left, right) => left.partial_cmp(&right),
            Promoted::Float(left, right) => left.partial_cmp(&right),
            Promoted::Double(left, right) => left.partial_cmp(&right),
        }
    }

    pub fn negative(self) -> Self {
        match self {
            Self::Int(value) => Self::Int(value.wrapping_neg()),
            Self::Long(value) => Self::Long(value.wrapping_neg()),
            Self::Float(value) => Self::Float(-value),
            Self::Double(value) => Self::Double(-value),
        }
    }

    /// Integers wrap. Dividing one by zero gives None.
    pub fn apply(self, operator: Operator, other: Self) -> Option<Self> {
        Some(match self.promote(other) {
            Promoted::Int(left, right) => {
                Self::Int(operator.on_integers(left.into(), right.into())? as i32)
            }
            Promoted::Long(left, right) => Self::Long(operator.on_integers(left, right)?),
            // A double has enough digits that rounding its result gives the result of the float operation.
            Promoted::Float(left, right) => {
                Self::Float(operator.on_doubles(left.into(), right.into()) as f32)
            }
            Promoted::Double(left, right) => Self::Double(operator.on_doubles(left, right)),
        })
    }
}

impl Operator {
    fn on_integers(self, left: i64, right: i64) -> Option<i64> {
        match self {
            Self::Add => Some(left.wrapping_add(right)),
            Self::Subtract => Some(left.wrapping_sub(right)),
            Self::Multiply => Some(left.wrapping_mul(right)),
            Self::Divide => (right != 0).then(|| left.wrapping_div(right)),
        }
    }

    fn on_doubles(self, left: f64, right: f64) -> f64 {
        match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide => left / right,
        }
    }
}
