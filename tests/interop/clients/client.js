// Runs a script of tool calls through the TypeScript SDK: client.js VARIANT TARGET CALLS.
// TARGET is a URL, or a command as a JSON list. It prints what it got as JSON.
const [variant, target, calls] = process.argv.slice(2);
const sdk =
  variant === "1"
    ? {
        ...(await import("@modelcontextprotocol/sdk/client/index.js")),
        ...(await import("@modelcontextprotocol/sdk/client/stdio.js")),
        ...(await import("@modelcontextprotocol/sdk/client/streamableHttp.js")),
      }
    : {
        ...(await import("@modelcontextprotocol/client")),
        ...(await import("@modelcontextprotocol/client/stdio")),
      };
const options = variant === "2-auto" ? { versionNegotiation: { mode: "auto" } } : {};
const client = new sdk.Client({ name: "test", version: "1" }, options);
if (target.startsWith("http")) {
  await client.connect(new sdk.StreamableHTTPClientTransport(new URL(target)));
} else {
  const [command, ...args] = JSON.parse(target);
  await client.connect(new sdk.StdioClientTransport({ command, args }));
}
const tools = (await client.listTools()).tools.map((tool) => tool.name);
const results = [];
for (const [name, args] of JSON.parse(calls)) {
  results.push(await client.callTool({ name, arguments: args }));
}
await client.close();
console.log(JSON.stringify({ tools, results }));
