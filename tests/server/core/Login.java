import java.sql.DriverManager;

/** For each URL, prints a value from the server, or that the login was refused. */
public class Login {
  public static void main(String[] urls) throws Exception {
    for (String url : urls) {
      try (var connection = DriverManager.getConnection(url);
          var rows = connection.createStatement().executeQuery("SELECT city FROM trips")) {
        rows.next();
        System.out.println(rows.getString(1));
      } catch (Exception error) {
        boolean refused = String.valueOf(error).contains("[unauthenticated]");
        System.out.println(refused ? "unauthenticated" : error);
      }
    }
  }
}
