// The little of protobuf's wire format that query.js needs, so that it runs on Node alone.
"use strict";

const { Buffer } = require("node:buffer");

const WIRE = { varint: 0, fixed64: 1, bytes: 2 };

/** @param {number} value */
function varint(value) {
  const bytes = [];
  for (; value >= 0x80; value >>>= 7) bytes.push((value & 0x7f) | 0x80);
  return Buffer.from([...bytes, value]);
}

/**
 * @param {number} field
 * @param {number} value
 */
function numberField(field, value) {
  return Buffer.concat([varint((field << 3) | WIRE.varint), varint(value)]);
}

/**
 * @param {number} field
 * @param {Buffer} value
 */
function bytesField(field, value) {
  return Buffer.concat([varint((field << 3) | WIRE.bytes), varint(value.length), value]);
}

class Reader {
  /** @param {Buffer} bytes */
  constructor(bytes) {
    this.bytes = bytes;
    this.position = 0;
  }

  /** @param {number} length */
  take(length) {
    return this.bytes.subarray(this.position, (this.position += length));
  }

  varint() {
    let value = 0n;
    for (let shift = 0n; ; shift += 7n) {
      const byte = this.bytes.readUInt8(this.position++);
      value |= BigInt(byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
  }
}

/**
 * Every value of a field that holds strings, messages or packed numbers.
 * @param {Buffer} message
 * @param {number} field
 */
function bytesOf(message, field) {
  const reader = new Reader(message);
  const values = [];
  while (reader.position < message.length) {
    const tag = Number(reader.varint());
    const wire = tag & 7;
    if (wire === WIRE.bytes) {
      const value = reader.take(Number(reader.varint()));
      if (tag >>> 3 === field) values.push(value);
    } else if (wire === WIRE.varint) {
      reader.varint();
    } else {
      reader.take(wire === WIRE.fixed64 ? 8 : 4);
    }
  }
  return values;
}

module.exports = { Reader, bytesField, bytesOf, numberField };
