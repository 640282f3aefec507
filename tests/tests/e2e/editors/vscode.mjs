// Uses the extension as a person would, and leaves screenshots.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { mkdirSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, resolve } from "node:path";
import { createInterface } from "node:readline";

const [codeServer, chromium, vsix, screenshots] = process.argv.slice(2);
const agentctl = (...words) => execFileSync("agentctl", words, { stdio: "pipe", encoding: "utf8" });

async function startServer() {
  const data = resolve("../code");
  const configure = (scope, settings) => {
    mkdirSync(`${data}/${scope}`, { recursive: true });
    writeFileSync(`${data}/${scope}/settings.json`, JSON.stringify(settings));
  };
  // The extensions get a login shell's PATH. A server keeps settings of the machine's scope in a file of their own.
  configure("Machine", {
    "agentd.agentctl": execFileSync("sh", ["-c", "command -v agentctl"], { encoding: "utf8" }).trim(),
  });
  configure("User", {
    "chat.disableAIFeatures": true,
    "extensions.autoCheckUpdates": false,
    "json.schemaDownload.enable": false,
    "typescript.disableAutomaticTypeAcquisition": true,
    "window.autoDetectColorScheme": true,
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.startupEditor": "none",
  });
  const env = { ...process.env, PATH: `${dirname(process.execPath)}:${process.env.PATH}`, EXTENSIONS_GALLERY: "{}" };
  const folders = ["--user-data-dir", data, "--extensions-dir", `${data}/extensions`];
  execFileSync(codeServer, [...folders, "--install-extension", vsix], { env, stdio: "pipe" });
  const quiet = ["--disable-telemetry", "--disable-update-check", "--disable-workspace-trust"];
  const server = spawn(codeServer, [...folders, ...quiet, "--auth", "none", "--bind-addr", "127.0.0.1:0"], {
    env,
    detached: true,
    stdio: ["ignore", "pipe", "ignore"],
  });
  process.on("exit", () => process.kill(-server.pid, "SIGKILL"));
  for await (const line of createInterface({ input: server.stdout })) {
    const address = line.match(/listening on (http\S+)/)?.[1];
    if (address) return address;
  }
}

const address = await startServer();
const browser = await createRequire(import.meta.url)("playwright-core").chromium.launch({
  executablePath: chromium,
  args: ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
const page = await browser.newPage({ viewport: { width: 1280, height: 800 }, colorScheme: "dark" });
page.setDefaultTimeout(40_000);
const chat = page.frameLocator("iframe.webview").frameLocator("#active-frame");
const input = chat.getByLabel("Message");
const editor = page.locator(".editor-instance");

async function sees(where, text) {
  await where.getByText(text).filter({ visible: true }).first().waitFor();
  console.log(`saw ${text}`);
}

async function pick(text) {
  await page.locator(".quick-input-list .monaco-list-row", { hasText: text }).first().click();
}

async function command(title) {
  await page.locator(".command-center-center").click();
  await page.locator(".quick-input-box input").fill(`>agentd: ${title}`);
  await pick(title);
}

async function openFile(name) {
  await page.locator(".command-center-center").click();
  await page.locator(".quick-input-box input").fill(name);
  await pick(name);
  await page.locator(".tab.active", { hasText: name }).waitFor();
}

async function say(text) {
  await input.pressSequentially(text);
  await input.press("Enter");
}

const shoot = (name) => page.screenshot({ path: `${screenshots}/${name}.png` });
const idle = () => chat.getByRole("button", { name: "Stop" }).waitFor({ state: "hidden" });

async function work() {
  await page.getByRole("treeitem", { name: "cart.js" }).dblclick();
  await editor.getByText("let").click({ clickCount: 3 });
  await command("Add Selection to Message");
  await input.and(chat.locator(":focus:not(:placeholder-shown)")).waitFor();
  await page.keyboard.type("Why is an empty cart not free?\n");
  await sees(chat, "Allow it to run outside the sandbox");
  await sees(editor, "sum = 0");
  await shoot("approval");
  await chat.getByRole("button", { name: "Allow", exact: true }).click();
  await sees(chat, "Changed 1 file");

  await sees(chat, "<img src=x onerror");
  await chat.getByText("echo '<b>").click();
  await sees(chat.locator("pre"), "<b>3 passed</b>");
  assert.equal(await chat.locator("img, b, a[href^='command:']").count(), 0);
  assert.equal(await chat.locator(".markdown strong").textContent(), "empty");

  await chat.getByRole("button", { name: "cart.js" }).click();
  await sees(page.locator(".monaco-diff-editor"), "sum = 1");
  await shoot("diff");
  await page.emulateMedia({ colorScheme: "light" });
  await command("Show Changes");
  await sees(page.locator(".multiDiffEditor"), "sum = 1");
  await shoot("light");
  await command("Undo Changes");
  await sees(chat, "Undid the changes of turn 1");

  await openFile("broken.json");
  await editor.locator(".squiggly-error").first().waitFor();
  await command("Fix Problems in File");
  await sees(chat.locator(".markdown"), "broken.json:1:6: error: Colon expected");
}

async function restarts() {
  await command("New Conversation");
  await chat.locator(".user").first().waitFor({ state: "detached" });
  await command("Open Conversation");
  await pick("From a script");
  await sees(chat, "Heard: From a script");
  await say("Wait");
  await sees(chat, /^waiting/);
  await say("Faster");
  await sees(chat.locator(".waiting"), "Faster");
  process.kill(JSON.parse(agentctl("daemon", "status", "--json")).pid, "SIGKILL");
  await sees(chat, "Heard: Faster");
  await idle();

  agentctl("daemon", "stop");
  await sees(chat, "Disconnected");
  agentctl("send", "-c", "old", "While\u2028away");
  await sees(chat, /Heard: While\saway/);
  await idle();
  await chat.getByRole("button", { name: "mock/m" }).click();
  await pick("mock/big");
  await sees(chat, "mock/big");
  await say("Wait");
  await sees(chat.locator(".running"), /^waiting/);
  await chat.getByRole("button", { name: "Stop" }).click();
  await sees(chat, /^Cancelled/);
  await shoot("restarts");

  const live = await chat.locator(".transcript").textContent();
  await page.reload();
  await sees(chat, /^Cancelled/);
  assert.equal(await chat.locator(".transcript").textContent(), live);
  agentctl("rm", "old");
  await sees(chat, "was removed");
}

try {
  await page.goto(`${address}?folder=${process.cwd()}`);
  await work();
  await restarts();
} catch (error) {
  await shoot("failure");
  throw error;
} finally {
  await browser.close();
}
process.exit();
