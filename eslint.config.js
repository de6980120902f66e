import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["**/target", "fuzz"] },
  js.configs.recommended,
  { files: ["broker/**"], languageOptions: { globals: globals.browser } },
  { files: ["examples/**"], languageOptions: { globals: globals.node } },
  { files: ["tests/**"], languageOptions: { globals: { ...globals.node, ...globals.browser } } },
];
