"""GitHub's OpenAPI file, which has over a thousand operations."""

POLICIES = """
permit (principal, action in Action::"call", resource);
@reason("commits must come from the bot")
forbid (principal, action == Action::"github.git/create-commit", resource)
unless { context.input has author && context.input.author.email like "*@bots.example.com" };
"""


def test_a_rule_on_a_nested_field_of_a_large_file(gateway, payments, peers):
    spec = peers / "node_modules/@octokit/openapi/generated/api.github.com.json"
    gateway.start(f'upstreams.github = {{ url = "{payments.url}", openapi = "{spec}" }}', POLICIES)
    assert gateway.cli("policy", "schema").count('action "github.') > 1000

    def commit(email):
        body = {"message": "m", "tree": "t", "author": {"name": "a", "email": email}}
        return gateway.send("POST", "/github/repos/o/r/git/commits", body)

    assert commit("ci@bots.example.com")[0] == 200
    status, reply = commit("ana@example.com")
    assert status == 403 and "commits must come from the bot" in reply
    assert len(payments.seen) == 1
