// Checks the messages on stdin against the schema that the argument names.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const Ajv = createRequire(import.meta.url)("ajv/dist/2020");
const fits = new Ajv({ validateFormats: false }).compile(JSON.parse(readFileSync(process.argv[2])));
for (const message of JSON.parse(readFileSync(0))) assert(fits(message), `${JSON.stringify(message)} does not fit`);
