// Checks the traffic on stdin against the schema in the ACP package. The schema's root lets any
// parameters pass as an extension's, so each message is also held to the type of its own method.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const Ajv = createRequire(import.meta.url)("ajv/dist/2020");
const schema = JSON.parse(readFileSync(`${process.env.NODE_PATH}/@agentclientprotocol/sdk/schema/v1/schema.json`));
const ajv = new Ajv({ strict: false, validateFormats: false, inlineRefs: false, code: { optimize: false } }).addSchema(
  schema,
  "acp",
);

function check(reference, value) {
  assert(ajv.validate(reference, value), `${JSON.stringify(value)} is no ${reference}: ${ajv.errorsText()}`);
}

function typeOf(method, isResult) {
  const isIt = ([name, type]) => type["x-method"] === method && name.endsWith("Response") === isResult;
  return `acp#/$defs/${Object.entries(schema.$defs).find(isIt)[0]}`;
}

const requests = new Map();
for (const { from, message, is_wrong } of JSON.parse(readFileSync(0))) {
  if (message.method) requests.set(`${from} ${message.id}`, message.method);
  if (is_wrong) continue;
  check("acp", message);
  const asked = requests.get(`${from === "agent" ? "client" : "agent"} ${message.id}`);
  if (message.method) check(typeOf(message.method, false), message.params);
  else if (!message.error) check(typeOf(asked, true), message.result);
}
