// Runs SQL on a trace with Perfetto's own engine, and prints one JSON object for each row.
//
//   node query.js ENGINE_DIRECTORY TRACE SQL...
//
// The engine is the web worker of Perfetto's UI. It speaks the RPC protocol of Perfetto's
// trace_processor.proto, from which the field numbers below come.
"use strict";

const { Buffer } = require("node:buffer");
const console = require("node:console");
const { webcrypto } = require("node:crypto");
const fs = require("node:fs");
const path = require("node:path");
const { performance } = require("node:perf_hooks");
const process = require("node:process");
const { setTimeout, clearTimeout } = require("node:timers");
const { setTimeout: nextTurn } = require("node:timers/promises");
const { URL } = require("node:url");
const { TextDecoder, TextEncoder } = require("node:util");
const vm = require("node:vm");

const { Reader, bytesField, bytesOf, numberField } = require("./protobuf.js");

/** @typedef {{ id: number, result: number }} Method A method, and the field that holds its result. */
/** @typedef {bigint | number | string | null} Cell */
/** @typedef {(method: Method, ...args: Buffer[]) => Buffer[]} Call Returns the parts of the result. */

const STREAM_MESSAGE = 1;
const RPC = { sequence: 1, request: 2, fatalError: 5, traceData: 101, queryArgs: 103 };
const APPEND = { id: 1, result: 201, error: 2 };
const FINALIZE = { id: 2, result: 212, error: 1 };
const QUERY = { id: 3, result: 203, sql: 1, columnNames: 1, error: 2, batch: 3 };
const BATCH = { types: 1, integers: 2, floats: 3, blobs: 4, strings: 5 };
const CELL = { integer: 2, float: 3, string: 4, blob: 5 };
const CHUNK_BYTES = 1 << 24;

/**
 * Starts the engine in a context that looks enough like a web worker.
 * @param {string} directory
 * @returns {Promise<Call>}
 */
async function startEngine(directory) {
  class XMLHttpRequest {
    response = new ArrayBuffer(0);
    /** @type {(method: string, url: string) => void} */
    open = (_, url) => {
      this.response = new Uint8Array(fs.readFileSync(path.join(directory, path.basename(url)))).buffer;
    };
    send() {}
  }
  const worker = vm.createContext({
    ...{ TextDecoder, TextEncoder, URL, Uint8Array, XMLHttpRequest, clearTimeout, performance, setTimeout },
    WorkerGlobalScope: class {},
    console: { ...console, log: console.error, warn() {} },
    crypto: webcrypto,
    importScripts() {},
    location: { href: "file:///engine_bundle.js" },
  });
  worker.self = worker;
  vm.runInContext(fs.readFileSync(path.join(directory, "engine_bundle.js"), "utf8"), worker);
  await nextTurn();

  /** @type {Buffer[]} */
  const replies = [];
  /** @type {{ postMessage(reply: Uint8Array): void, onmessage(event: { data: Buffer }): void }} */
  const port = { postMessage: (reply) => replies.push(Buffer.from(reply)), onmessage() {} };
  // The worker puts its own handler on the port, and from then on replies before that returns.
  worker.onmessage({ data: port });

  let sequence = 0;
  return (method, ...args) => {
    const header = [numberField(RPC.sequence, sequence++), numberField(RPC.request, method.id)];
    port.onmessage({ data: bytesField(STREAM_MESSAGE, Buffer.concat([...header, ...args])) });
    const messages = bytesOf(Buffer.concat(replies.splice(0)), STREAM_MESSAGE);
    throwIfError(messages, RPC.fatalError);
    return messages.flatMap((message) => bytesOf(message, method.result));
  };
}

/**
 * @param {Buffer[]} messages
 * @param {number} field
 */
function throwIfError(messages, field) {
  const error = messages.flatMap((message) => bytesOf(message, field)).join("");
  if (error) throw new Error(error);
}

/**
 * @param {Call} call
 * @param {Buffer} trace
 */
function load(call, trace) {
  for (let start = 0; start < trace.length; start += CHUNK_BYTES) {
    throwIfError(call(APPEND, bytesField(RPC.traceData, trace.subarray(start, start + CHUNK_BYTES))), APPEND.error);
  }
  throwIfError(call(FINALIZE), FINALIZE.error);
}

/**
 * A batch lists the type of each cell, row by row, and keeps the values of each type apart.
 * @param {Buffer} batch
 * @returns {Cell[]} Blobs are given in hexadecimal.
 */
function cellsOf(batch) {
  /** @param {number} field */
  const packed = (field) => Buffer.concat(bytesOf(batch, field));
  const integers = new Reader(packed(BATCH.integers));
  const floats = new Reader(packed(BATCH.floats));
  const strings = packed(BATCH.strings).toString().split("\0").values();
  const blobs = bytesOf(batch, BATCH.blobs).values();
  return Array.from(packed(BATCH.types), (type) => {
    switch (type) {
      case CELL.integer:
        return BigInt.asIntN(64, integers.varint());
      case CELL.float:
        return floats.take(8).readDoubleLE();
      case CELL.string:
        return strings.next().value ?? null;
      case CELL.blob:
        return blobs.next().value?.toString("hex") ?? null;
      default:
        return null;
    }
  });
}

/**
 * @param {Call} call
 * @param {string} sql
 * @returns {Generator<string>} A line of JSON for each row, in which integers keep all 64 bits.
 */
function* query(call, sql) {
  const parts = call(QUERY, bytesField(RPC.queryArgs, bytesField(QUERY.sql, Buffer.from(sql))));
  throwIfError(parts, QUERY.error);
  const columns = parts.flatMap((part) => bytesOf(part, QUERY.columnNames)).map(String);
  const cells = parts.flatMap((part) => bytesOf(part, QUERY.batch)).flatMap(cellsOf);
  for (let row = 0; row < cells.length; row += columns.length) {
    const members = columns.map((name, column) => {
      const cell = cells[row + column];
      return `${JSON.stringify(name)}:${typeof cell === "bigint" ? cell : JSON.stringify(cell)}`;
    });
    yield `{${members.join(",")}}`;
  }
}

async function main() {
  const [directory, trace, ...statements] = process.argv.slice(2);
  if (statements.length === 0) throw new Error("usage: node query.js ENGINE_DIRECTORY TRACE SQL...");
  const call = await startEngine(directory);
  load(call, fs.readFileSync(trace));
  for (const sql of statements) {
    for (const row of query(call, sql)) console.log(row);
  }
}

main().catch((error) => {
  console.error(String(error));
  process.exitCode = 1;
});
