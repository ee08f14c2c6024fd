"use strict";

module.exports = [
  require("@eslint/js").configs.recommended,
  {
    languageOptions: { sourceType: "commonjs" },
    rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error", strict: "error" },
  },
  { files: ["**/page.js"], languageOptions: { sourceType: "module" } },
];
