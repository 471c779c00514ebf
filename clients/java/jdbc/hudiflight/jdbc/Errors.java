package hudiflight.jdbc;

import java.sql.BatchUpdateException;
import java.sql.SQLException;
import java.sql.SQLTransactionRollbackException;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Turns what Arrow's driver throws, which may be unchecked, into the exceptions of JDBC. */
final class Errors {
  static final String CONFLICT = "conflict";

  private static final String SERIALIZATION_FAILURE = "40001";
  private static final Pattern CODE = Pattern.compile("\\[([a-z_]+)\\] ");

  private Errors() {}

  static SQLException translate(Throwable error) {
    if (error instanceof BatchUpdateException || error instanceof SQLTransactionRollbackException) {
      return (SQLException) error;
    }
    if (code(error).equals(CONFLICT)) {
      String message = rootCause(error).getMessage();
      return new SQLTransactionRollbackException(message, SERIALIZATION_FAILURE, error);
    }
    return error instanceof SQLException
        ? (SQLException) error
        : new SQLException(error.getMessage(), error);
  }

  /** Returns the server's code for an error, or "" if the error is not the server's answer. */
  static String code(Throwable error) {
    Throwable root = rootCause(error); // the others quote the statement, which may hold anything
    Matcher code = CODE.matcher(String.valueOf(root.getMessage()));
    return isFromFlight(root) && code.find() ? code.group(1) : "";
  }

  static Throwable rootCause(Throwable error) {
    return error.getCause() == null ? error : rootCause(error.getCause());
  }

  /** The class is named, and not imported, because Arrow's jar moves it to a private package. */
  private static boolean isFromFlight(Throwable error) {
    return error.getClass().getSimpleName().equals("FlightRuntimeException");
  }
}
