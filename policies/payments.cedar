// Nothing is allowed without a permit.
@id("finance-may-pay")
permit (principal in Group::"finance", action in Action::"call", resource == Upstream::"pay");

@id("refund-cap")
@reason("refunds over 5,000 are not allowed")
forbid (principal, action == Action::"pay.refund", resource)
when { context.input.amount.greaterThan(decimal("5000.0")) };

@id("refunds-are-positive")
@reason("a refund must be above zero")
forbid (principal, action == Action::"pay.refund", resource)
unless { context.input.amount.greaterThan(decimal("0.0")) };

@id("large-refunds") @approval
@reason("refunds over 500 need a person's approval")
forbid (principal, action == Action::"pay.refund", resource)
when { context.input.amount.greaterThan(decimal("500.0")) };

@id("customers-only")
@reason("refunds go only to a customer id")
forbid (principal, action == Action::"pay.refund", resource)
unless { context.checks.to_customer };

// On trial: the record shows what this would deny, and the call goes on.
@id("explain-refunds-over-200") @shadow
forbid (principal, action == Action::"pay.refund", resource)
when { context.input.amount.greaterThan(decimal("200.0")) }
unless { context.input has note };
